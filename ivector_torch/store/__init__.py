"""Models and enrolled speakers on disk, and models that other tools trained."""

"""Simulated recording channels, copies of speech through them, and the synthetic corpus."""

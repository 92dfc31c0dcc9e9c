"""The jobs behind the commands. Only this layer knows about runs: their folders, caches, stages and messages."""

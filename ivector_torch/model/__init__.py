"""Whole systems: embedders and scorers put together, the speakers enrolled in them, and their files."""

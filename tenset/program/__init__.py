"""Compute graphs, steps and loop nests: plain data and pure functions."""

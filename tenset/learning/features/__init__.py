"""A program on a machine, as numbers."""

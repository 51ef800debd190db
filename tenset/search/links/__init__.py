"""The loops of one link of a chain: a file for each kind."""

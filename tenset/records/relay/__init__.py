"""Compute graphs as Relay and TOPI wrote them, rebuilt from their shapes."""

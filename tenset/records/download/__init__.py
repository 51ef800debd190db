"""Fetch and unpack TenSet's archives."""

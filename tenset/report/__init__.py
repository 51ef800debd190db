"""HTML pages from logs."""

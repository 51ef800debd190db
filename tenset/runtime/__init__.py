"""This host's CPU and threads; load and call an exported library."""

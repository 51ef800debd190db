"""Build, check and time programs in worker processes."""

"""Join search, cost model and measuring."""

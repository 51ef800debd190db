"""All that a deployed model needs. It imports only NumPy and itself, so it can ship alone."""

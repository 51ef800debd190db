"""Cost models: fit, predict, save and score."""

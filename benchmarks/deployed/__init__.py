"""The parts of deploying.py."""

"""Make a neural network fast on a CPU in minutes."""

from tenset.errors import TensetError

__all__ = ["TensetError"]

"""The sketch rules for GPUs, and the estimate that ranks their programs. Read rules.py first."""

"""Attention with a running softmax. Read kernel.py first; block.py is its innermost part."""

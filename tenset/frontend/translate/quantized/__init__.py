"""Quantized models. Reading order: `affine.py` (quantizing and dequantizing), `products.py` (sums
of bytes), `blocks.py` (packed weights), `patterns.py` (QDQ graphs) and `operators.py`."""

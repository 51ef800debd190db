"""Sketch rules, and the evolution that searches them."""

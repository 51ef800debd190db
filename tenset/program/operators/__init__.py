"""Recognise what a compute graph does, and build its variants."""

"""The Python API that `tenset` exports."""

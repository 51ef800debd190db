"""What a kit runs. It needs Python 3.10, NumPy, and the few files of tenset's that the kit holds.
Start at main.py."""

"""The parts of `benchmarks/kit.py`. Start at folder.py. `portable/` and run.py go into the kit."""

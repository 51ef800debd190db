#!/usr/bin/env python3
"""Measure the records that ship in the package, on a quiet machine. It resumes LOG if stopped.

docs/architecture.md says how they and their model then go into tenset/shipped/.
"""

import argparse
from pathlib import Path

from tenset.tuning.shipped import collect

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    collect(
        arguments.log,
        arguments.seed,
        lambda done, total: print(f"{done} of {total} tasks", flush=True),
    )

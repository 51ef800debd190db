#!/usr/bin/env python3
"""TenSet's name for `tenset print-tasks`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["print-tasks", *sys.argv[1:]]))

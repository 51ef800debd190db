#!/usr/bin/env python3
"""TenSet's name for `tenset print-programs`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["print-programs", *sys.argv[1:]]))

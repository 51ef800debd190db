#!/usr/bin/env python3
"""TenSet's name for `tenset make-dataset`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["make-dataset", *sys.argv[1:]]))

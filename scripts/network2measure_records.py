#!/usr/bin/env python3
"""TenSet's name for `tenset network2measure-records`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["network2measure-records", *sys.argv[1:]]))

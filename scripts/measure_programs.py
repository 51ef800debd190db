#!/usr/bin/env python3
"""TenSet's name for `tenset measure-programs`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["measure-programs", *sys.argv[1:]]))

#!/usr/bin/env python3
"""TenSet's name for `tenset eval-model`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["eval-model", *sys.argv[1:]]))

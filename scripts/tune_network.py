#!/usr/bin/env python3
"""TenSet's name for `tenset tune`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["tune", *sys.argv[1:]]))

#!/usr/bin/env python3
"""TenSet's name for `tenset dump-programs`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["dump-programs", *sys.argv[1:]]))

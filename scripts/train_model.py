#!/usr/bin/env python3
"""TenSet's name for `tenset train`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))

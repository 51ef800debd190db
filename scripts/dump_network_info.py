#!/usr/bin/env python3
"""TenSet's name for `tenset dump-network-info`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["dump-network-info", *sys.argv[1:]]))

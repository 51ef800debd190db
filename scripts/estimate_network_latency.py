#!/usr/bin/env python3
"""TenSet's name for `tenset estimate-latency`."""

import sys

from tenset.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["estimate-latency", *sys.argv[1:]]))

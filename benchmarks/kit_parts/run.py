"""Check and time tenset on this machine: python run.py --help"""

import importlib.util
import sys

if __name__ == "__main__":
    is_recent = sys.version_info >= (3, 10)
    if not (is_recent and sys.platform == "linux" and importlib.util.find_spec("numpy")):
        sys.exit("the kit needs Linux, and Python 3.10 or later with NumPy; use such a Python")
    from portable.main import main

    sys.exit(main())

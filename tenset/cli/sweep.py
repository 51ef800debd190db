"""The last program of a command that was stopped: sweep.py STATUS MESSAGE [PATH ...]

It ends the process's children and removes the paths. It is run by its path, and imports no tenset.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_EXIT_SECONDS = 1


def main(status: str, message: str, *paths: str) -> int:
    children = psutil.Process().children()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(children, _EXIT_SECONDS)
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            Path(path).unlink()
    with suppress(OSError):  # after SIGHUP there is no terminal
        print(message, file=sys.stderr)
    return int(status)


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))

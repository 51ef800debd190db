"""A stream that takes any file's name, and names itself when its disk is full."""

import os
from typing import Any, TextIO

from tenset.system.files import printable, writing


class Output:
    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with writing(self._name):
            self._stream.write(
                printable(text).encode(encoding, "backslashreplace").decode(encoding)
            )
        return len(text)

    def flush(self) -> None:
        with writing(self._name):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def flush_or_discard(stream: TextIO) -> None:
    """Or Python's last flush would fail again, and say so."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

"""Logs and task files may be compressed. The name says how."""

import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

OPENERS: dict[str, Callable[..., Any]] = {".xz": lzma.open, ".gz": gzip.open}
DECOMPRESSION_ERRORS = (EOFError, lzma.LZMAError, gzip.BadGzipFile, zlib.error)


def open_bytes(path: Path) -> IO[bytes]:
    return OPENERS.get(path.suffix, open)(path, "rb")


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in OPENERS else path

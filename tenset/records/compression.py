"""Logs and task files may be compressed. The name says how."""

import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import zstandard


class _ZstdReader(io.RawIOBase):
    """`zstandard.open` takes a file that was cut short for a whole one; this raises EOFError."""

    def __init__(self, path: Path) -> None:
        self._rest = memoryview(b"")
        self._pieces = self._decompress(path)

    @staticmethod
    def _decompress(path: Path) -> Iterator[bytes]:
        decompressor, frame, data = zstandard.ZstdDecompressor(), None, b""
        with path.open("rb") as file:
            while data := data or file.read(1024):  # which can expand to 32 MiB
                frame = frame or decompressor.decompressobj()
                if piece := frame.decompress(data):
                    yield piece
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if frame:
            raise EOFError("the last frame is cut short")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


def _open_zstd(path: Path, mode: str) -> IO[bytes]:
    if mode == "rb":
        return io.BufferedReader(_ZstdReader(path), 1 << 16)
    return zstandard.open(path, mode, zstandard.ZstdCompressor(write_checksum=True))


OPENERS: dict[str, Callable[..., Any]] = {".xz": lzma.open, ".gz": gzip.open, ".zst": _open_zstd}
DECOMPRESSION_ERRORS = (EOFError, lzma.LZMAError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError)


def open_bytes(path: Path, mode: str = "rb") -> IO[bytes]:
    return OPENERS.get(path.suffix, open)(path, mode)


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in OPENERS else path

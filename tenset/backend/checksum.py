"""Fletcher's two sums over a library's weights, as driver/weights.c has them.

They are of 32-bit words, in 64 bits. A CRC would take the first run several times as long.
"""

import struct

import numpy as np

WORD_BYTES = 4
_ROW_WORDS = 1024


class Checksum:
    """Of `size_bytes` that are zero until parts are added, in any order."""

    def __init__(self, size_bytes: int) -> None:
        self._words = size_bytes // WORD_BYTES
        # The sum starts at 1, or a file that ends in zeros would pass.
        self._sum, self._sum_of_sums = 1, self._words

    def add(self, offset: int, content: np.ndarray) -> None:
        """`content` is flat bytes, and `offset` is that of a word."""
        whole, rest = np.split(content, [len(content) - len(content) % (_ROW_WORDS * WORD_BYTES)])
        self._add_rows(offset, whole)
        self._add_rows(offset + len(whole), np.pad(rest, (0, _ROW_WORDS * WORD_BYTES - len(rest))))

    def _add_rows(self, offset: int, content: np.ndarray) -> None:
        """Word i of n counts n - i times in the second sum, and i is 1024 * row + column."""
        words = content.view("<u4").reshape(-1, _ROW_WORDS)
        rows, columns = (words.sum(axis, np.uint64) for axis in (1, 0))
        by_row, by_column = (int(s @ np.arange(len(s), dtype=np.uint64)) for s in (rows, columns))
        total, left = int(rows.sum()), self._words - offset // WORD_BYTES
        self._sum += total
        self._sum_of_sums += left * total - _ROW_WORDS * by_row - by_column

    def to_bytes(self) -> bytes:
        return struct.pack("<2Q", self._sum % 2**64, self._sum_of_sums % 2**64)

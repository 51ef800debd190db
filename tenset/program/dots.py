"""Dot products of bytes, four to a *word*. A product of quantized tensors is a sum of these over
words, so it is tiled, packed and vectorized just as a product of floats is.

backend/dots.py says which instructions compute each. Any CPU can compute any of them, slowly.
"""

from typing import NamedTuple

import numpy as np

from tenset.program.dtype import INT8, UINT8, DType

GROUP = 4  # bytes in a word, the first of them lowest
EACH_BYTE = 0x01010101
_SHORT_PAIR = 128  # 255 times this still fits in 16 bits


class Dot(NamedTuple):
    """Takes two uint32 words, and gives an int32."""

    first: DType  # of each byte
    second: DType
    instructions: int = 1  # with the addition to the sum
    spare_registers: int = 0  # for constants and partial results
    second_registers: int = 1  # that hold one vector of the second operand
    first_mask: int = 0xFF  # the bits of each of the first's bytes that count
    needs_short_pairs: bool = False  # in the second operand; see `has_short_pairs`
    is_folded: bool = False  # it is then less than the product by `offset` of the second operand

    def factors(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of two arrays of words, along a new last axis."""
        a = bytes_of(first, self.first)
        return a if self.first_mask == 0xFF else a & self.first_mask, bytes_of(second, self.second)

    def offset(self, second: np.ndarray) -> np.ndarray:
        """For each byte of the second operand."""
        return second.astype(np.int32) * np.where(second < 0, np.int32(127), np.int32(128))

    def evaluate(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        a, b = self.factors(first, second)
        products = a.astype(np.int32) * b
        return (products - self.offset(b) if self.is_folded else products).sum(-1, np.int32)


DOTS: dict[str, Dot] = {
    "dot_us": Dot(UINT8, INT8),
    "dot_ss": Dot(INT8, INT8),
    "dot_uu": Dot(UINT8, UINT8),
    # The rest are for x86 without VNNI, where two products are added in 16 bits, which saturate.
    "dot_short": Dot(UINT8, INT8, 3, 2, needs_short_pairs=True),
    # |w| times a - 128, or times 127 - a where w is negative: neither factor is then past 128.
    "dot_folded": Dot(UINT8, INT8, 4, 2, 2, is_folded=True),
    "dot_nibbles": Dot(UINT8, INT8, 2, 2, first_mask=0x0F),
}


def bytes_of(words: np.ndarray, dtype: DType) -> np.ndarray:
    return np.asarray(words)[..., None].view(dtype.storage)


def has_short_pairs(weights: np.ndarray) -> bool:
    """Whether no two neighbours along the last axis can saturate, whatever they multiply."""
    return bool(
        np.abs(weights[..., ::2].astype(np.int16) + weights[..., 1::2]).max() <= _SHORT_PAIR
    )

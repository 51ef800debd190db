"""The types of a tensor's elements. docs/types.md says what each means for a user."""

from __future__ import annotations

import math
from enum import Flag, StrEnum, auto
from typing import NoReturn

import numpy as np


class Kind(Flag):
    BOOL = auto()
    SIGNED = auto()
    UNSIGNED = auto()
    FLOAT = auto()
    INTEGER = SIGNED | UNSIGNED
    NUMBER = INTEGER | FLOAT
    ANY = NUMBER | BOOL


class UnsupportedTypeError(ValueError):
    """Its argument is the type's name."""


class DType(StrEnum):
    """Equal to its name, which is also how digests, task files and manifests write it."""

    # The name, kind and bits; and a float's bits of precision, the implied one included.
    FLOAT32 = "float32", Kind.FLOAT, 32, 24
    FLOAT64 = "float64", Kind.FLOAT, 64, 53
    FLOAT16 = "float16", Kind.FLOAT, 16, 11
    BFLOAT16 = "bfloat16", Kind.FLOAT, 16, 8
    INT8 = "int8", Kind.SIGNED, 8
    INT16 = "int16", Kind.SIGNED, 16
    INT32 = "int32", Kind.SIGNED, 32
    INT64 = "int64", Kind.SIGNED, 64
    UINT8 = "uint8", Kind.UNSIGNED, 8
    UINT16 = "uint16", Kind.UNSIGNED, 16
    UINT32 = "uint32", Kind.UNSIGNED, 32
    UINT64 = "uint64", Kind.UNSIGNED, 64
    BOOL = "bool", Kind.BOOL, 8

    kind: Kind
    bits: int  # in memory
    precision: int
    itemsize: int
    is_float: bool
    is_integer: bool
    is_half: bool  # only stored and converted: arithmetic on it is float32's
    storage: np.dtype  # NumPy has no bfloat16, so arrays hold its bits as uint16

    def __new__(cls, name: str, kind: Kind = Kind.ANY, bits: int = 0, precision: int = 0) -> DType:
        self = str.__new__(cls, name)
        self._value_ = name
        self.kind, self.bits, self.precision, self.itemsize = kind, bits, precision, bits // 8
        self.is_float, self.is_integer = kind is Kind.FLOAT, kind in Kind.INTEGER
        self.is_half = self.is_float and bits < 32
        self.storage = np.dtype("uint16" if name == "bfloat16" else name)
        return self

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise UnsupportedTypeError(value)

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        if self.is_float:
            return -math.inf, math.inf
        if self.kind is Kind.SIGNED:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1 if self.is_integer else 1

    @property
    def arithmetic(self) -> DType:
        """The type in which its values are computed with, and summed."""
        return FLOAT32 if self.is_half else self

    @property
    def largest(self) -> float:
        """A float's largest finite number."""
        return math.ldexp(
            2 - 2.0 ** (1 - self.precision), 2 ** (self.bits - self.precision - 1) - 1
        )

    def from_storage(self, array: np.ndarray) -> np.ndarray:
        """The numbers in an array of `storage`, in the `arithmetic` type."""
        if self is DType.BFLOAT16:  # the upper half of a float32
            return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
        return array.astype(np.float32) if self.is_half else array

    def to_storage(self, numbers: np.ndarray) -> np.ndarray:
        """As an array of `storage`. A half is rounded to float32 first, and then to even."""
        with np.errstate(all="ignore"):
            wide = np.asarray(numbers, self.arithmetic.storage)
            if self is not DType.BFLOAT16:
                return np.asarray(wide, self.storage)
            word = wide.view(np.uint32)
            rounded = (word + 0x7FFF + (word >> 16 & 1)) >> 16
            return np.where(np.isnan(wide), word >> 16 | 0x40, rounded).astype(np.uint16)


FLOAT32, FLOAT64, INT32, INT64, BOOL = map(DType, ("float32", "float64", "int32", "int64", "bool"))
INT8, UINT8, UINT32 = map(DType, ("int8", "uint8", "uint32"))
HALVES = frozenset(dtype for dtype in DType if dtype.is_half)

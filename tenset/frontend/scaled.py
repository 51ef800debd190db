"""The integers that a float tensor stands for, so that its readers can work on those instead."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tenset.frontend.tensor import Tensor, axes_of


class Term(NamedTuple):
    """(codes - zero) * scale. All three have one shape; `zero` is int32."""

    codes: Tensor
    zero: Tensor
    scale: Tensor
    block: int = 0  # codes along one axis that share a scale, unless all or none do
    is_product: bool = False  # its codes are int32 sums that leave room for a bias

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Term":
        return Term(function(self.codes), function(self.zero), function(self.scale), *self[3:])

    @property
    def is_constant(self) -> bool:
        return all(compact(each).is_constant for each in (self.codes, self.zero, self.scale))

    @property
    def varying_axes(self) -> set[int]:
        """Along which the scale or the zero changes."""
        return varying_axes(self.scale) | varying_axes(self.zero)


class Scaled(NamedTuple):
    """A sum of terms, clamped."""

    terms: tuple[Term, ...]
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_clamped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Scaled":
        return self._replace(terms=tuple(term.mapped(function) for term in self.terms))


def varying_axes(x: Tensor) -> set[int]:
    return {number for number, axis in enumerate(axes_of(x.shape)) if axis in x.offset.variables}


def compact(x: Tensor) -> Tensor:
    """With a length of 1 along the axes in which it is broadcast."""
    varying = varying_axes(x)
    return x.view((n if axis in varying else 1 for axis, n in enumerate(x.shape)), lambda *at: at)

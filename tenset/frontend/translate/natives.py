"""How translators call the algorithms of program/natives/."""

from collections.abc import Sequence

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.tensor import Shape, Tensor
from tenset.program.dtype import INT64
from tenset.program.natives import NATIVES
from tenset.program.size import LARGEST, bounds, is_open

COUNT: tuple[Shape, str] = ((1,), INT64)  # the output that says how much of the others is used


def call(
    builder: Builder,
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[tuple[Shape, str]],
    numbers: Sequence[int],
    reals: Sequence[float] = (),
    error: str = "",
) -> list[Tensor]:
    """`builder.native`, but for constants, which the algorithm's twin takes now."""
    sizes = [*numbers, *(size for shape, _ in outputs for size in shape)]
    if is_open(*sizes) or not all(x.is_constant for x in inputs):
        return builder.native(name, inputs, outputs, numbers, reals, error)
    results = [np.zeros(shape, dtype) for shape, dtype in outputs]
    if NATIVES[name]([x.value for x in inputs], results, numbers, reals):
        raise ValueError(error)
    return [*map(builder.constant, results)]


def counted(builder: Builder, count: Tensor, most: int) -> int:
    """A `COUNT`, as a size."""
    return builder.read(count, 0, min(bounds(most)[1], LARGEST))[0] if most else 0


def start_of(builder: Builder, x: Tensor, shape: Shape) -> Tensor:
    """The first elements of an output that was made at its upper bound."""
    if 0 in shape:
        return builder.empty(shape, x.dtype)
    if x.is_constant:
        return builder.constant(x.value.reshape(-1)[: np.prod(shape)].reshape(shape))
    return Tensor.of(x.window.buffer, shape, x.dtype)

"""Read images between their pixels, at points that depend on the data.

Two small tables say which pixels each point takes, and with what weights. The kernel that reads the
pixels then has the channels last, and no other work to repeat for each of them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from tenset.frontend.builder import Builder, Element
from tenset.frontend.tensor import Shape, Tensor
from tenset.frontend.translate.elementwise import absolute, add, clamp, less, minimum, mul, select
from tenset.frontend.translate.indices import trusted
from tenset.program.dtype import INT32
from tenset.program.expression import Expression, all_of, apply, cast
from tenset.program.index import Index
from tenset.program.size import greatest

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis
_CUBIC_SLOPE = -0.75  # of Keys's kernel, at a distance of 1

Padding = Callable[[Expression, int], Expression]  # from a whole float and a length to an int32


@dataclass(frozen=True)
class Points:
    """The functions take a point's indices."""

    shape: Shape
    image: Element  # in the batch
    coordinates: Sequence[Element]  # in pixels, one for each spatial axis
    scale: Element | None = None
    groups: int = 1  # of channels. If there are several, the last axis of `shape` says which


def zeros(pixel: Expression, length: int) -> Expression:
    """A pixel that stays outside counts as 0. So does one at NaN, with any padding but a mirror."""
    return cast(pixel, INT32)


def border(pixel: Expression, length: int) -> Expression:
    return cast(clamp(pixel, 0, length - 1), INT32)


def mirror(repeats_edge: bool) -> Padding:
    def reflected(pixel: Expression, length: int) -> Expression:
        period = 2 * (length - 1 + repeats_edge)
        place = apply("floormod", cast(pixel, INT32), greatest(period, 1))
        return minimum(place, apply("sub", period - repeats_edge, place))

    return reflected


def channels_last(x: Tensor) -> Tensor:
    return x.transpose((0, *range(2, x.rank), 1))


def channels_first(x: Tensor) -> Tensor:
    return x.transpose((0, x.rank - 1, *range(1, x.rank - 1)))


def _pixel(coordinate: Expression, tap: Index, mode: str) -> Expression:
    if mode == "nearest":
        return apply("round", coordinate)
    return add(apply("floor", coordinate), tap - (mode == "cubic"))


def _weight(coordinate: Expression, tap: Index, mode: str) -> Expression:
    distance = absolute(apply("sub", coordinate, _pixel(coordinate, tap, mode)))
    if mode == "linear":
        return apply("sub", 1, distance)
    a, is_near = _CUBIC_SLOPE, all_of(less(0, tap), less(tap, 3))
    pairs = zip((a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a), strict=True)
    one = cast(Index(1), distance.dtype)
    factors = [select(is_near, mul(one, near), far) for near, far in pairs]
    return reduce(lambda total, factor: add(mul(total, distance), factor), factors)


def interpolated(
    builder: Builder, x: Tensor, points: Points, mode: str, padding: Padding
) -> Tensor:
    """Of [batch, channels, *lengths], as [*points.shape, channels of a group]."""
    lengths, channels = x.shape[2:], x.shape[1] // points.groups
    shape, rank = (*points.shape, channels), len(lengths)
    if not x.size or 0 in shape:
        return builder.constant(0, x.dtype).broadcast(shape)
    rows = x.shape[0] * math.prod(lengths) * points.groups
    pixels = Tensor.of(builder.stored(channels_last(x), range(x.rank)), (rows, channels), x.dtype)

    def place(*at: Index) -> Expression:
        """The row of `pixels`, or -1."""
        row, tests = points.image(*at[rank:]), []
        for coordinate, tap, length in zip(points.coordinates, at, lengths, strict=False):
            index = padding(_pixel(coordinate(*at[rank:]), tap, mode), length)
            row = add(mul(row, length), index)
            tests += [apply("le", 0, index), less(index, length)]
        row = add(mul(row, points.groups), at[-1]) if points.groups > 1 else row
        return select(all_of(*tests), row, -1)

    def weight(*at: Index) -> Expression:
        pairs = zip(points.coordinates, at, strict=False)
        factors = [_weight(coordinate(*at[rank:]), tap, mode) for coordinate, tap in pairs]
        return reduce(mul, factors + ([points.scale(*at[rank:])] if points.scale else []))

    table = (TAPS[mode],) * rank + points.shape
    places = builder.compute("places", table, place)
    weights = builder.compute("weights", table, weight) if mode != "nearest" else None

    def term(at: Sequence[Index], channel: Index) -> Expression:
        value = pixels(trusted(row := places(*at), rows), channel)
        if weights:
            value = mul(weights(*at), cast(value, weights.dtype))
        return apply("if", apply("le", 0, row), value, 0)

    def element(*at: Index) -> Expression:
        corners = itertools.product(map(Index, range(TAPS[mode])), repeat=rank)
        return cast(reduce(add, (term((*taps, *at[:-1]), at[-1]) for taps in corners)), x.dtype)

    return builder.compute("sampled", shape, element)

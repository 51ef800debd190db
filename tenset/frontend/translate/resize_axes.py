"""What Resize does to each axis: its new length, and where each output lies in the input.

All of it is in float32, so that lengths and ties fall as in ONNX Runtime.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.facts import current, require, require_at_least, require_equal
from tenset.frontend.tensor import of_size
from tenset.frontend.translate.elements import reals_of
from tenset.frontend.translate.elementwise import add, div, less, maximum, minimum, mul, select, sub
from tenset.frontend.translate.site import Site, from_front
from tenset.program.dtype import FLOAT32, INT64
from tenset.program.expression import Constant, Expression, apply, cast
from tenset.program.index import Index
from tenset.program.size import (
    LARGEST,
    Size,
    below,
    either,
    equal,
    exact_quotient,
    greatest,
    is_open,
)

Real = float | Expression  # an expression is a float32 that only a run can tell
_FINEST = 1024  # denominator of a scale whose products with usual lengths are exact


class Stretch(NamedTuple):
    old: int
    new: int
    scale: Real
    crop: tuple[Real, ...] = ()  # its start and end, as parts of the axis
    is_idle: int = 0  # whether it stays as it is, whatever its scale

    @property
    def is_fixed(self) -> bool:
        is_known = all(isinstance(each, float) for each in (self.scale, *self.crop))
        return is_known and not is_open(self.old, self.new, self.is_idle)


def real(value: Real) -> Expression:
    if isinstance(value, Size | int):
        return of_size(value, FLOAT32)
    return Constant(value) if isinstance(value, float) else value


def coordinate_mode(site: Site) -> str:
    default = "half_pixel" if site.opset >= 11 else "asymmetric"
    return str(site.attribute("coordinate_transformation_mode", default))


def stretches_of(site: Site) -> dict[int, Stretch]:
    """By axis, without those that surely stay as they are."""
    x = site[0]
    axes = [from_front(axis, x.rank) for axis in site.attribute("axes", range(x.rank))]
    olds = [x.shape[axis] for axis in axes]
    if news := site.numbers(3, "sizes", None, len(axes)):
        news, scales = _by_sizes(site, olds, news)
    else:
        scales = _reals(site, 2 if site.opset >= 11 else 1, "scales", len(axes))
        news = _scaled(site.builder, olds, scales)
    for new in news:
        require_at_least(new, 0, f"an axis would have a length of {new}")
    crops: Sequence[tuple[Real, ...]] = [()] * len(axes)
    if coordinate_mode(site) == "tf_crop_and_resize":
        roi = _reals(site, 1, "roi", 2 * len(axes))
        crops = list(zip(roi, roi[len(axes) :], strict=False))
    idle = [*map(current, map(equal, olds, news))]
    if not site.attribute("antialias", 0):  # ONNX Runtime then copies only if no length changes
        idle = [1 - either(*(1 - each for each in idle))] * len(axes)
    fields = zip(axes, olds, news, scales, crops, idle, strict=True)
    return {
        axis: Stretch(old, new, scale, crop, is_idle * _may_keep_length(scale))
        for axis, old, new, scale, crop, is_idle in fields
        if scale != 1 and is_idle != 1
    }


def _may_keep_length(scale: Real) -> int:
    """That of an axis that is not empty."""
    return int(not isinstance(scale, float) or 0.5 <= scale < 2)


def _reals(site: Site, number: int, name: str, count: int) -> list[Real]:
    if (x := site.optional(number)) is None:
        return list(site.attribute(name))
    require_equal(x.size, count, f"its input `{name}` must have {count} elements")
    return reals_of(site.builder, x)


def _by_sizes(site: Site, olds: Sequence[int], news: list[int]) -> tuple[list[int], list[Real]]:
    """The new lengths, and the scales."""
    for old, new in zip(olds, news, strict=True):
        require(either(below(0, old), equal(new, 0), old == new), "it stretches an empty axis")
    scales = [*map(_ratio, news, olds)]
    if (policy := site.attribute("keep_aspect_ratio_policy", "stretch")) == "stretch":
        has_batch = len(olds) > 3 and not site.attribute("axes", None)
        if has_batch and site.attribute("mode", "nearest") != "nearest" and is_open(olds[0]):
            require_equal(olds[0], news[0], "it would blend the entries of a batch")
        return news, scales
    if not is_open(*olds, *news):
        scale = (min if policy == "not_larger" else max)(s for s in scales if isinstance(s, float))
        return [math.floor(scale * old + 0.5) for old in olds], [scale] * len(olds)
    common = reduce(minimum if policy == "not_larger" else maximum, map(real, scales))
    lengths = [add(mul(common, real(old)), 0.5) for old in olds]
    return _truncated(site.builder, lengths), [common] * len(olds)


def _ratio(new: int, old: int) -> Real:
    if new == old or not old:
        return 1.0
    if not is_open(new, old):
        return new / old
    if isinstance(times := exact_quotient(new, old), int):
        return float(times)
    if new and isinstance(parts := exact_quotient(old, new), int):
        return 1 / parts
    return div(real(new), real(greatest(old, 1)))


def _scaled(builder: Builder, olds: Sequence[int], scales: Sequence[Real]) -> list[int]:
    def exact(old: int, scale: Real) -> int | None:
        if not isinstance(scale, float):
            return None
        require(0 < scale < math.inf, f"a scale is {scale}")
        if not is_open(old):
            return int(np.float32(scale) * old)
        numerator, denominator = scale.as_integer_ratio()
        return old * numerator // denominator if denominator <= _FINEST else None

    news = [exact(*each) for each in zip(olds, scales, strict=True)]
    products = [
        mul(real(scale), real(old))
        for old, scale, new in zip(olds, scales, news, strict=True)
        if new is None
    ]
    computed = iter(_truncated(builder, products) if products else ())
    return [next(computed) if new is None else new for new in news]


def _truncated(builder: Builder, lengths: Sequence[Expression]) -> list[int]:
    def length(at: Index) -> Expression:
        value = lengths[-1]
        for number in reversed(range(len(lengths) - 1)):
            value = select(apply("le", at, number), lengths[number], value)
        return cast(value, INT64)

    return builder.read(builder.compute("lengths", (len(lengths),), length), -1, LARGEST + 1)


def coordinate(site: Site, stretch: Stretch, output: Index) -> Expression:
    """Where an output lies in the input."""
    at, scale = cast(output, FLOAT32), real(stretch.scale)
    old, new = real(stretch.old), real(stretch.new)
    middle, is_long = div(add(at, 0.5), scale), less(1, stretch.new + Index())
    extent, steps = real(stretch.old - 1), real(greatest(stretch.new - 1, 1))
    match mode := coordinate_mode(site):
        case "half_pixel":
            place = sub(middle, 0.5)
        case "half_pixel_symmetric":
            offset = mul(div(old, 2), sub(1, div(new, mul(scale, old))))
            place = sub(add(offset, middle), 0.5)
        case "pytorch_half_pixel":
            place = select(is_long, sub(middle, 0.5), at)
        case "tf_half_pixel_for_nn":
            place = middle
        case "align_corners":
            place = div(mul(at, extent), steps)
        case "asymmetric":
            place = div(at, scale)
        case "tf_crop_and_resize":
            start, end = map(real, stretch.crop)
            along = add(mul(start, extent), div(mul(mul(at, sub(end, start)), extent), steps))
            place = select(is_long, along, mul(mul(add(start, end), 0.5), extent))
        case _:
            raise ValueError(f"its coordinates are {mode}")
    place = select(less(0, Index(stretch.is_idle)), at, place)
    return place if isinstance(stretch.scale, float) else select(apply("eq", scale, 1), at, place)

"""Pools, computed with the channels last."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.facts import require_at_least
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.elementwise import absolute, add, div, mul, select
from tenset.frontend.translate.site import Site, Translator
from tenset.frontend.translate.slides import (
    Slide,
    axis_names,
    channels_first,
    padded_for,
    slides_of,
    too_small,
)
from tenset.program.dtype import INT64
from tenset.program.expression import Expression, apply, cast, within
from tenset.program.graph import compute
from tenset.program.index import Index, flatten
from tenset.program.size import at_most, ceil_divide, greatest, is_open


def _slides(site: Site, kernel: Sequence[int]) -> list[Slide]:
    why = too_small(site, kernel)
    for size in site[0].shape[2:]:
        require_at_least(size, 1, why)

    def outputs_of(slide: Slide) -> int:
        stride, room = slide.stride, slide.room
        require_at_least(room, 1 - 2 * stride, why)
        if site.attribute("ceil_mode", 0):  # but no window starts in the padding at the end
            return ceil_divide(room + min(stride, slide.span - slide.after), stride)
        if stride == 1:
            return room + 1
        # ONNX Runtime rounds towards 0, so a window may be a little larger than the image.
        return greatest(room // stride + 1, 1) - at_most(room, -stride)

    return slides_of(site, kernel, outputs_of)


def _pool(builder: Builder, x: Tensor, slides: Sequence[Slide], reducer: str) -> Tensor:
    if not x.size or any(not slide.outputs for slide in slides):
        return builder.empty((*x.shape[:2], *(slide.outputs for slide in slides)), x.dtype)
    padded = padded_for(builder, x, slides, x.dtype.range[0] if reducer == "max" else 0)
    rank = len(slides)
    stage = compute(
        f"{reducer}_pool",
        (x.shape[0], *(slide.outputs for slide in slides), x.shape[1]),
        lambda n, *at: padded(n, *map(Slide.tap, slides, at, at[rank + 1 :]), at[rank]),
        axis_names(slides, "n {} c"),
        [slide.kernel for slide in slides],
        axis_names(slides, "{}", "k{0}"),
        reducer,
    )
    return channels_first(builder.add(stage, "window"))


def _max_pool(site: Site) -> list[Tensor]:
    slides = _slides(site, site.attribute("kernel_shape"))
    peaks = _pool(site.builder, site[0], slides, "max")
    return [peaks, _indices(site, slides, peaks)] if any(site.node.output[1:]) else [peaks]


def _indices(site: Site, slides: Sequence[Slide], peaks: Tensor) -> Tensor:
    """Where in the flat input each window's first maximum is."""
    builder, x, rank = site.builder, site[0], len(slides)
    image, order = x.shape[2:], (0, *range(2, x.rank), 1)

    def place(n: Index, c: Index, *rest: Index) -> Expression:
        taps = map(Slide.tap, slides, rest, rest[rank:])
        at = [tap - slide.before for tap, slide in zip(taps, slides, strict=True)]
        value, last = x(n, c, *at), math.prod(image) - 1
        is_peak = apply("eq", value, peaks(n, c, *rest[:rank]))
        is_peak = apply("or", is_peak, apply("ne", value, value)) if x.dtype.is_float else is_peak
        return apply("if", within(at, image), select(is_peak, flatten(at, image), last), last)

    def index(*at: Index) -> Expression:
        found = places(*at)
        if site.attribute("storage_order", 0):  # the image's first axis is then the fastest
            coordinates = (
                apply("mod", div(found, math.prod(image[axis + 1 :])), size)
                for axis, size in enumerate(image)
            )
            steps = (math.prod(image[:axis]) for axis in range(rank))
            found = reduce(add, map(mul, coordinates, steps))
        return cast(add(found, flatten(at[:2], x.shape[:2]) * math.prod(image)), INT64)

    kernel = tuple(slide.kernel for slide in slides)
    places = builder.compute("place", peaks.shape, place, order, kernel, "min", "window")
    return builder.compute("indices", peaks.shape, index, order)


def _average_pool(site: Site) -> Tensor:
    builder, slides = site.builder, _slides(site, site.attribute("kernel_shape"))
    total = _pool(builder, site[0], slides, "sum")

    def count(*at: Index) -> Expression:
        pairs = zip(slides, at, strict=True)
        taps: list[Expression] = [_counted(site, *each).at_least(1) for each in pairs]
        return cast(reduce(mul, taps), total.dtype)

    if not total.size:
        return total
    if is_open(*site[0].shape[2:]):
        return builder.compute(
            "average", total.shape, lambda *at: div(total(*at), count(*at[2:])), total.order
        )
    counts = builder.compute("counts", total.shape[2:], count).value
    size = builder.constant(counts if np.ptp(counts) else counts.flat[0])
    return builder.map("average", div, total, size)


def _counted(site: Site, slide: Slide, output: Index) -> Index:
    """How many of a window's taps its mean is taken over."""
    start = output * slide.stride
    first, end = slide.before, slide.before + slide.size
    if site.attribute("count_include_pad", 0):
        if site.opset < 19 and not site.attribute("ceil_mode", 0):
            return Index(slide.kernel)  # as in ONNX Runtime, even if it is larger than the image
        first, end = 0, end + slide.after

    def taps_before(limit: int) -> Index:
        return (limit - start + (slide.dilation - 1)) // slide.dilation

    return taps_before(end).at_most(slide.kernel) - taps_before(first).at_least(0)


def _lp_pool(site: Site, kernel: Sequence[int]) -> Tensor:
    builder, p = site.builder, site.attribute("p", 2)
    powers = builder.map(
        "power", lambda x: x * x if p == 2 else apply("pow", absolute(x), p), site[0]
    )
    total = _pool(builder, powers, _slides(site, kernel), "sum")
    return builder.map("root", lambda x: apply("pow", x, 1 / p), total)


TRANSLATORS: dict[str, Translator] = {
    "AveragePool": _average_pool,
    "GlobalLpPool": lambda site: _lp_pool(site, site[0].shape[2:]),
    "LpPool": lambda site: _lp_pool(site, site.attribute("kernel_shape")),
    "MaxPool": _max_pool,
}

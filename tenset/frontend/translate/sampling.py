"""GridSample and DeformConv, which read images between their pixels; and Col2Im."""

import math
from collections.abc import Sequence
from functools import partial

from tenset.frontend.facts import require, require_at_least, require_equal
from tenset.frontend.tensor import Shape, Tensor
from tenset.frontend.translate.elementwise import absolute, add, less, mul, select, sub
from tenset.frontend.translate.interpolation import (
    TAPS,
    Points,
    border,
    channels_first,
    interpolated,
    mirror,
    zeros,
)
from tenset.frontend.translate.matmul import matmul
from tenset.frontend.translate.site import Site, Translator
from tenset.program.expression import Expression, all_of, apply, within
from tenset.program.index import Index, flatten
from tenset.program.size import ceil_divide

_FARTHEST = 2.0**62  # ONNX Runtime puts a coordinate beyond this, or a NaN, at the first edge


def require_shape(x: Tensor, shape: Shape, name: str) -> None:
    why = f"its input `{name}` is {list(x.shape)}, not {list(shape)}"
    require(x.rank == len(shape), why)
    for own, size in zip(x.shape, shape, strict=True):
        require_equal(own, size, why)


def _grid_sample(site: Site) -> Tensor:
    x, grid, rank = site[0], site[1], site[0].rank - 2
    mode, aligns = site.attribute("mode", "linear"), site.attribute("align_corners", 0)
    paddings = {"zeros": zeros, "border": border, "reflection": mirror(not aligns)}
    padding = site.attribute("padding_mode", "zeros")
    require((mode := mode.removeprefix("bi")) in TAPS, f"its mode is {mode}")
    require(padding in paddings, f"its padding_mode is {padding}")
    require(rank > 0 and grid.rank == x.rank, f"{list(grid.shape)} is no grid for {list(x.shape)}")
    require_shape(grid, (x.shape[0], *grid.shape[1:-1], rank), "grid")

    def coordinate(axis: int, *at: Index) -> Expression:
        doubled, length = add(grid(*at, Index(rank - 1 - axis)), 1), x.shape[2 + axis]
        pixel = mul(mul(doubled, length - 1) if aligns else sub(mul(doubled, length), 1), 0.5)
        return select(less(absolute(pixel), _FARTHEST), pixel, 0 if aligns else -0.5)

    coordinates = [partial(coordinate, axis) for axis in range(rank)]
    points = Points(grid.shape[:-1], lambda *at: at[0], coordinates)
    return channels_first(interpolated(site.builder, x, points, mode, paddings[padding]))


def _steps(site: Site, rank: int) -> tuple[list[int], list[int], list[int]]:
    """The strides, dilations and pads."""
    strides, dilations = (site.attribute(x, None) or [1] * rank for x in ("strides", "dilations"))
    pads = site.attribute("pads", None) or [0] * 2 * rank
    is_whole = rank > 0 and len(strides) == len(dilations) == len(pads) / 2 == rank
    require(is_whole, f"its strides, dilations or pads are not those of {rank} axes")
    require(min(strides + dilations) > 0, "a stride or dilation is below 1")
    return strides, dilations, pads


def _window_counts(site: Site, lengths: Sequence[int], kernel: Sequence[int]) -> Shape:
    strides, dilations, pads = _steps(site, rank := len(kernel))
    counts = tuple(
        (length + pads[at] + pads[rank + at] - (kernel[at] - 1) * dilations[at] - 1) // strides[at]
        + 1
        for at, length in enumerate(lengths)
    )
    for count in counts:
        require_at_least(count, 0, f"{list(lengths)} is too small for a kernel of {list(kernel)}")
    return counts


def _deform_conv(site: Site) -> Tensor:
    """Each output's taps are sampled into a row, which an ordinary matmul takes."""
    builder, x, weight, offsets = site.builder, site[0], site[1], site[2]
    bias, mask, rank = site.optional(3), site.optional(4), x.rank - 2
    groups, offset_groups = site.attribute("group", 1), site.attribute("offset_group", 1)
    require(weight.rank == x.rank > 2, f"{list(weight.shape)} is no weight for {list(x.shape)}")
    (batch, channels), (filters, depth, *kernel) = x.shape[:2], weight.shape
    why = f"its groups do not fit {list(x.shape)} and a weight of {list(weight.shape)}"
    require(min(groups, offset_groups) > 0, why)
    for rest in (channels - depth * groups, channels % offset_groups, filters % groups):
        require_equal(rest, 0, why)
    counts, taps = _window_counts(site, x.shape[2:], kernel), math.prod(kernel)
    strides, dilations, pads = _steps(site, rank)
    require_shape(offsets, (batch, offset_groups * taps * rank, *counts), "offset")
    if mask:
        require_shape(mask, (batch, offset_groups * taps, *counts), "mask")

    def read(table: Tensor, per_tap: int, which: int, n: Index, *rest: Index) -> Expression:
        tap = flatten((rest[-1], *rest[rank:-1]), (offset_groups, *kernel))
        return table(n, tap * per_tap + which, *rest[:rank])

    def coordinate(axis: int, n: Index, *rest: Index) -> Expression:
        plain = rest[axis] * strides[axis] + rest[rank + axis] * dilations[axis] - pads[axis]
        return add(read(offsets, rank, axis, n, *rest), plain)

    points = Points(
        (batch, *counts, *kernel, offset_groups),
        lambda *at: at[0],
        [partial(coordinate, axis) for axis in range(rank)],
        partial(read, mask, 1, 0) if mask else None,
        offset_groups,
    )
    rows, each = batch * math.prod(counts), filters // groups
    samples = interpolated(builder, x, points, "linear", zeros).reshape((rows, taps, groups, depth))
    weight = weight.reshape((groups, each, depth, taps)).transpose((0, 3, 2, 1))
    result = matmul(
        builder,
        samples.transpose((2, 0, 1, 3)).reshape((groups, rows, taps * depth)),
        weight.reshape((groups, taps * depth, each)),
        (1, 0, 2),
    )
    result = result.transpose((1, 0, 2)).reshape((batch, *counts, filters))
    return channels_first(builder.map("bias", add, result, bias) if bias else result)


def _col2im(site: Site) -> Tensor:
    """Each pixel adds up the windows that cover it."""
    builder, x = site.builder, site[0]
    lengths, kernel = site.numbers(1, "image_shape"), site.numbers(2, "block_shape")
    why = f"{list(x.shape)} is not an image of {lengths} in blocks of {kernel}"
    require(x.rank == 3 and len(lengths) == len(kernel), why)
    for size in kernel:
        require_at_least(size, 1, why)
    strides, dilations, pads = _steps(site, rank := len(kernel))
    counts, channels = _window_counts(site, lengths, kernel), x.shape[1] // math.prod(kernel)
    require_equal(x.shape[1], channels * math.prod(kernel), why)
    require_equal(x.shape[2], math.prod(counts), why)
    shape = (x.shape[0], channels, *lengths)
    if not x.size:
        return builder.constant(0, x.dtype).broadcast(shape)
    columns = Tensor.of(builder.stored(x, range(3)), (*shape[:2], *kernel, *counts), x.dtype)

    def element(n: Index, c: Index, *rest: Index) -> Expression:
        taps, windows, tests = [], [], []
        for axis, stride in enumerate(strides):
            place, tap = rest[axis] + pads[axis], rest[rank + axis]
            if dilations[axis] == 1:  # so only every stride-th tap can reach it
                taps.append(place % stride + tap * stride)
                windows.append(place // stride - tap)
            else:
                taps.append(tap)
                windows.append((start := place - tap * dilations[axis]) // stride)
                tests.append(apply("eq", start % stride, 0))
        is_covered = all_of(*tests, within(taps + windows, (*kernel, *counts)))
        return apply("if", is_covered, columns(n, c, *taps, *windows), 0)

    over = (
        ceil_divide(size, stride) if dilation == 1 else size
        for size, stride, dilation in zip(kernel, strides, dilations, strict=True)
    )
    return builder.compute("col2im", shape, element, over=tuple(over), kind="window")


TRANSLATORS: dict[str, Translator] = {
    "Col2Im": _col2im,
    "DeformConv": _deform_conv,
    "GridSample": _grid_sample,
}

"""Slice and Pad: operators that move the ends of axes."""

import math
import operator
from collections.abc import Sequence

from tenset.frontend.facts import current, require, require_at_least
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.axes import flags_by_axis, selected, viewed
from tenset.frontend.translate.site import Site, Translator, from_front
from tenset.program.expression import Expression, apply, within
from tenset.program.index import Index, is_within
from tenset.program.size import (
    LARGEST,
    at_most,
    below,
    bounds,
    ceil_divide,
    chosen,
    either,
    equal,
    greatest,
    is_at_most,
    is_open,
    least,
)


def _slice(site: Site) -> Tensor:
    x, starts = site[0], site.numbers(1, "starts")
    count = len(starts)
    axes = site.numbers(3, "axes", range(count), count)
    ends, steps = site.numbers(2, "ends", count=count), site.numbers(4, "steps", [1] * count, count)
    cuts = list(zip(starts, ends, steps, strict=True))
    if is_open(*axes):
        return _slice_of_open_axes(site, axes, cuts)
    for given, (start, end, step) in zip(axes, cuts, strict=True):
        axis = from_front(given, x.rank)
        end = LARGEST if _is_beyond(x, axis, end) else end
        x = x.part(axis, *_positions(x.shape[axis], start, end, step))
    return x


def _is_beyond(x: Tensor, axis: int, end: int) -> bool:
    """Whether no tensor can be so long. Some exporters write 10**9 for the end of an axis."""
    others = math.prod(size for size in put(x.shape, axis) if not is_open(size))
    return not is_open(end) and end >= 10**9 and end * others > LARGEST


def _slice_of_open_axes(site: Site, axes: Sequence[int], cuts: Sequence[Sequence[int]]) -> Tensor:
    x = site[0]
    columns = flags_by_axis(axes, x.rank)
    lengths = (selected(flags, x.shape) for flags in zip(*columns, strict=True))
    firsts, counts, steps = zip(
        *(_positions(length, *cut) for length, cut in zip(lengths, cuts, strict=True)), strict=True
    )

    def source(index: Index, flags: Sequence[int]) -> Index:
        return index * (_mixed(flags, steps) + 1 - sum(flags)) + _mixed(flags, firsts)

    shape = [selected(flags, counts, size) for flags, size in zip(columns, x.shape, strict=True)]
    return viewed(site.builder, x, shape, lambda *at: map(source, at, columns))


def _mixed(flags: Sequence[int], sizes: Sequence[int]) -> int:
    """The size whose flag is set, or else 0."""
    return sum(map(operator.mul, flags, sizes))


def _positions(length: int, start: int, end: int, step: int) -> tuple[int, int, int]:
    """The first position, the count and the step. The first means nothing where there is none."""
    require(1 - equal(step, 0), "its step is 0")
    if not is_open(length, start, end, step):
        positions = range(length)[max(start, -length) : end : step]
        return positions.start, len(positions), step

    def from_start(at: int) -> int:
        if not is_open(at) and abs(at) >= LARGEST:
            return length if at > 0 else -1
        return at + length * current(below(at, 0))

    first, end = greatest(from_start(start), 0), from_start(end)
    if step == 1 and least(end, length) == length and not is_open(start) and start < 0:
        return length - least(-start, length), least(-start, length), 1
    step, rises = least(greatest(step, -LARGEST), LARGEST), current(below(0, step))
    top = least(first, length - 1)
    distance = chosen(rises, least(end, length) - first, top - greatest(end, -1))
    count = greatest(ceil_divide(distance, greatest(step, -step, 1)), 0) if length else 0
    return current(chosen(rises, first, top)), current(count), current(step)


def _pad(site: Site) -> Tensor:
    x, mode = site[0], site.attribute("mode", "constant")
    require(mode in ("constant", "edge", "reflect", "wrap"), f"its mode is {mode}")
    axes = site.numbers(3, "axes", range(x.rank))
    pads = site.numbers(1, "pads", count=2 * len(axes))
    require(len(pads) == 2 * len(axes), f"it has {len(pads)} pads for {len(axes)} axes")
    columns = flags_by_axis(axes, x.rank)
    widths = [(_mixed(flags, pads), _mixed(flags, pads[len(axes) :])) for flags in columns]
    shape, offsets = [*map(_padded_length, x.shape, widths)], []
    is_empty = either(*(equal(length, 0) for length in shape))
    for axis, (size, length, (before, after)) in enumerate(
        zip(x.shape, shape, widths, strict=True)
    ):
        if mode == "constant" and is_open(size, before, after) and not _crops(before, after):
            is_safe = max(map(abs, bounds(before))) <= LARGEST  # in a kernel's int32
            offsets.append(before if is_safe else least(greatest(before, -size), length))
        else:
            x = _cropped(x, axis, before, after)
            why = f"axis {axis} is too short for pads of {before} and {after} in mode {mode}"
            require(either(is_empty, _suffices(mode, x.shape[axis], greatest(before, after))), why)
            offsets.append(greatest(before, 0))
    if tuple(shape) == x.shape and not any(offsets):
        return x
    given = site.optional(2)
    default = site.builder.constant(site.attribute("value", 0), x.dtype)
    fill = (given if given and given.size else default).reshape(())
    if not x.size:
        return fill.broadcast(tuple(shape))

    def element(*at: Index) -> Expression:
        inner = [*map(operator.sub, at, offsets)]
        if mode == "constant":
            return apply("if", within(inner, x.shape), x(*inner), fill())
        return x(*(_continued(mode, *each) for each in zip(inner, x.shape, strict=True)))

    return site.builder.compute("padded", tuple(shape), element, x.order)


def _padded_length(size: int, widths: Sequence[int]) -> int:
    require_at_least(length := size + sum(widths), 0, "it removes more than there is")
    is_data = is_open(*widths) and bounds(sum(widths))[0] < -LARGEST
    return greatest(length, 0) if is_data else length  # one atom, or products would have many terms


def _crops(before: int, after: int) -> bool:
    return is_at_most(before, 0) and is_at_most(after, 0)


def _cropped(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Without what negative pads remove."""
    count = x.shape[axis] + least(before, 0) + least(after, 0)
    return x.part(
        axis, greatest(-before, 0), count if _crops(before, after) else greatest(count, 0)
    )


def _suffices(mode: str, size: int, width: int) -> int:
    """Whether an axis has the elements to fill a pad from. An open one is reflected only once."""
    needed = {"constant": 0, "reflect": width + 1 if is_open(size) else 1}.get(mode, 1)
    return either(at_most(width, 0), at_most(needed, size))


def _continued(mode: str, index: Index, size: int) -> Index:
    """The position that stands in for one beyond the ends."""
    if is_within(index, size):
        return index
    if mode == "edge" or size == 1:
        return index.at_least(0).at_most(size - 1)
    if mode == "wrap":
        return index % size
    low, high = index.range
    if not is_open(size) and not (is_at_most(1 - size, low) and is_at_most(high, 2 * (size - 1))):
        index %= 2 * (size - 1)
    return index.at_least(0).at_most(size - 1) * 2 - index


TRANSLATORS: dict[str, Translator] = {"Pad": _pad, "Slice": _slice}

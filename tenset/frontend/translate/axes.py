"""Lists of axes that are inputs. Flags say which axes they name, so one kernel serves them all."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from tenset.frontend.builder import Builder
from tenset.frontend.facts import current, require
from tenset.frontend.tensor import Tensor
from tenset.program.index import Index, flatten, unflatten
from tenset.program.size import at_most, below, either, equal, greatest, is_open


def flags_of(axis: int, rank: int) -> list[int]:
    """For each of `rank` axes, whether it is this one."""
    why = f"there is no axis {axis} among {rank}"
    require(at_most(-rank, axis), why)
    require(below(axis, rank), why)
    return [current(equal(axis % rank, each)) for each in range(rank)]


def flags_by_axis(axes: Sequence[int], rank: int, may_repeat: bool = False) -> list[list[int]]:
    """For each of `rank` axes, whether each entry of the list names it."""
    entries = [flags_of(axis, rank) for axis in axes]
    columns = [[flags[axis] for flags in entries] for axis in range(rank)]
    if not may_repeat:
        require(1 - either(*(below(1, sum(each)) for each in columns)), "it names an axis twice")
    return columns


def named(axes: Sequence[int], rank: int) -> list[int]:
    """For each of `rank` axes, whether the list has it. A fixed list may have it twice."""
    return [either(*flags) for flags in flags_by_axis(axes, rank, not is_open(*axes))]


def selected(flags: Sequence[int], sizes: Sequence[int], otherwise: int = 0) -> int:
    """The size whose flag is set. As a sum, it would multiply the terms of each product."""
    pairs = [(flag, size) for flag, size in zip(flags, sizes, strict=True) if flag]
    if sure := [size for flag, size in pairs if flag == 1]:
        return sure[0]
    if not pairs:
        return otherwise
    return greatest(*(flag * size for flag, size in pairs), (1 - either(*flags)) * otherwise)


def viewed(
    builder: Builder, x: Tensor, shape: Sequence[int], source: Callable[..., Iterable[Index]]
) -> Tensor:
    """`x.view`, also of a tensor that is empty where only a run can tell which size is the 0."""
    if x.size or 0 in shape:
        return x.view(shape, source)
    return builder.constant(0, x.dtype).broadcast(tuple(shape))


def regrouped(builder: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x.reshape`, for a shape that surely fits."""
    return viewed(builder, x, shape, lambda *at: unflatten(flatten(at, shape), x.shape))


def without_axes(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """They must be of length 1."""
    kept = [1 - flag for flag in named(axes, x.rank)]
    places = list(accumulate(kept, initial=0))
    rank = x.rank - len(axes) if is_open(*axes) else places[-1]
    shape = [
        selected(
            [is_kept * equal(at, new) for is_kept, at in zip(kept, places, strict=False)], x.shape
        )
        for new in range(rank)
    ]
    return regrouped(builder, x, shape)


def with_axes(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Of length 1, at these places of the result."""
    kept = [1 - either(*flags) for flags in flags_by_axis(axes, x.rank + len(axes))]
    shape = [
        selected([is_kept * equal(at, old) for old in range(x.rank)], x.shape, 1)
        for is_kept, at in zip(kept, accumulate(kept, initial=0), strict=False)
    ]
    return regrouped(builder, x, shape)

"""Operators that index one tensor by another."""

from collections.abc import Callable, Sequence

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.facts import current, decided, require, require_at_least
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.elementwise import less, select
from tenset.frontend.translate.indices import (
    checked,
    checked_together,
    note_limit,
    out_of_range,
    trusted,
    wrapped,
)
from tenset.frontend.translate.site import Site, Translator, from_front
from tenset.program.dtype import INT32, INT64
from tenset.program.expression import Expression, apply, cast
from tenset.program.index import Index, linear_sum
from tenset.program.size import at_most, either, equal, is_open


def _as_progression(table: np.ndarray) -> Callable[..., Index] | None:
    """The table as a function of its indices, if it is affine in them."""
    first = int(table.flat[0])
    steps = [
        int(table[put((0,) * table.ndim, axis, min(size - 1, 1))]) - first
        for axis, size in enumerate(table.shape)
    ]
    grids: Sequence[np.ndarray] = np.indices(table.shape, sparse=True)
    if np.any(table != first + sum(step * grid for step, grid in zip(steps, grids, strict=True))):
        return None
    return lambda *at: linear_sum(zip(at, steps, strict=True)) + first


def take(builder: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    shape, end = put(x.shape, axis, *indices.shape), axis + indices.rank
    if 0 in shape:
        return builder.empty(shape, x.dtype)
    if not x.shape[axis]:
        return _from_nothing(builder, x, indices, shape)
    is_fixed = indices.is_constant and not is_open(x.shape[axis])
    if is_fixed and (line := _as_progression(wrapped(indices.value, x.shape[axis]))):
        return x.view(shape, lambda *at: (*at[:axis], line(*at[axis:end]), *at[end:]))
    index = checked(builder, indices, x.shape[axis])
    if indices.size == 1 and isinstance(place := index(*[Index()] * indices.rank), Index):
        return x.view(shape, lambda *at: (*at[:axis], place, *at[end:]))
    x = builder.dense(x)
    order = [
        new
        for old in x.order
        for new in (range(axis, end) if old == axis else [old + (indices.rank - 1) * (old > axis)])
    ]
    return builder.compute(
        "gather", shape, lambda *at: x(*at[:axis], index(*at[axis:end]), *at[end:]), order
    )


def _from_nothing(builder: Builder, x: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    require(equal(indices.size, 0), "it indexes an empty tensor")
    return builder.constant(0, x.dtype).broadcast(shape)


def require_inside(indices: Tensor, x: Tensor, axis: int) -> None:
    """Along the other axes, as GatherElements and ScatterElements need."""
    why = f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}"
    require(indices.rank == x.rank, why)
    for own, size in zip(put(indices.shape, axis), put(x.shape, axis), strict=True):
        require(at_most(own, size), why)


def depth_of(indices: Tensor, rank: int) -> int:
    """How many of `rank` axes the indices of GatherND or ScatterND name."""
    why = f"indices of shape {list(indices.shape)} name more than {rank} axes"
    require(indices.rank > 0, "its indices are a scalar")
    return decided(indices.shape[-1], range(rank + 1), why)


def _gather_elements(site: Site) -> Tensor:
    x, axis, shape = site.builder.dense(site[0]), site.axis(0), site[1].shape
    require_inside(site[1], x, axis)
    if not (x.size and site[1].size):
        return _from_nothing(site.builder, x, site[1], shape)
    index = checked(site.builder, site[1], x.shape[axis])
    return site.builder.compute("gather", shape, lambda *at: x(*put(at, axis, index(*at))))


def _gather_nd(site: Site) -> Tensor:
    builder, indices, batch = site.builder, site[1], site.attribute("batch_dims", 0)
    x, last = builder.dense(site[0]), indices.rank - 1
    why = f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}"
    require(0 <= batch <= min(last, x.rank), why)
    pairs = list(zip(x.shape[:batch], indices.shape, strict=False))
    for own, size in pairs:
        require(own in (1, size) or either(equal(own, size), equal(own, 1)), why)
    steps, depth = [current(equal(*pair)) for pair in pairs], depth_of(indices, x.rank - batch)
    shape, sizes = indices.shape[:-1] + x.shape[batch + depth :], x.shape[batch : batch + depth]
    if 0 in shape:
        return builder.empty(shape, x.dtype)
    if not x.size:
        return _from_nothing(builder, x, indices, shape)
    parts = [indices.part(last, number, 1) for number in range(depth)]
    if is_open(indices.size):
        columns = checked_together(builder, parts, sizes)
    else:  # released logs name these kernels
        columns = [checked(builder, *pair) for pair in zip(parts, sizes, strict=True)]

    def element(*at: Index) -> Expression:
        places = (column(*at[:last], Index()) for column in columns)
        return x(*map(Index.__mul__, at, steps), *places, *at[last:])

    return builder.compute("gather", shape, element)


def _one_hot(site: Site) -> Tensor:
    builder, indices, (depth,) = site.builder, site[0], site.builder.read(site[1])
    require_at_least(depth, 0, f"its depth is {depth}")
    require(equal(site[2].size, 2), f"it has {site[2].size} values, not 2")
    axis = from_front(site.attribute("axis", -1), indices.rank + 1)
    off, on = (site[2].reshape((2,)).part(0, number, 1) for number in (0, 1))
    classes = builder.compute("range", (depth,), lambda i: cast(i, INT64))
    chosen = builder.map(
        "one_hot",
        lambda i, c: apply("or", *(apply("eq", cast(i, INT64), c - n) for n in (0, depth))),
        indices.reshape((*indices.shape[:axis], 1, *indices.shape[axis:])),
        classes.along(axis, indices.rank + 1),
    )
    return builder.map("one_hot", select, chosen, on, off)


def _top_k(site: Site) -> list[Tensor]:
    builder, x, axis = site.builder, site.builder.dense(site[0]), site.axis(-1)
    (count,) = site.numbers(1, "k") if site.optional(1) else [site.attribute("k")]
    why = f"it takes {count} of {x.shape[axis]}"
    require_at_least(count, 0, why)
    require(at_most(count, x.shape[axis]), why)
    if 0 in (shape := put(x.shape, axis, count)) or not x.size:
        return [builder.constant(0, dtype).broadcast(shape) for dtype in (x.dtype, INT64)]
    places = builder.routine(
        "largest" if site.attribute("largest", 1) else "smallest", x, axis, count
    )
    return [
        builder.compute(
            "top",
            shape,
            lambda *at: x(*put(at, axis, trusted(places(*at), x.shape[axis]))),
            x.order,
        ),
        builder.map("cast", lambda place: cast(place, INT64), places),
    ]


def _reverse_sequence(site: Site) -> Tensor:
    builder, x, lengths = site.builder, site.builder.dense(site[0]), site[1]
    batch, time = site.attribute("batch_axis", 1), site.attribute("time_axis", 0)
    require({batch, time} == {0, 1} and x.rank > 1, f"its axes are {batch} and {time}")
    why, longest = f"{list(lengths.shape)} lengths do not fit {list(x.shape)}", x.shape[time]
    require(lengths.rank == 1 and equal(lengths.size, x.shape[batch]), why)
    if not x.size:
        return x
    error = out_of_range(builder, lengths, f"from 0 to {longest}", "a length")
    outside = builder.map("outside", lambda n: apply("or", less(n, 0), less(longest, n)), lengths)
    builder.require_zero(outside, error)
    note_limit(builder, lengths, longest + 1)

    def element(*at: Index) -> Expression:
        mirrored = apply("sub", cast(lengths(at[batch]), INT32), at[time] + 1)
        return x(*put(at, time, select(less(mirrored, 0), at[time], mirrored)))

    return builder.compute("reversed", x.shape, element, x.order)


TRANSLATORS: dict[str, Translator] = {
    "Gather": lambda site: take(site.builder, site[0], site[1], site.axis(0)),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "TopK": _top_k,
}

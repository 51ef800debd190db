"""Operators that write updates into a copy of a tensor. Of two for one place, the last stays."""

import math
from collections.abc import Sequence

import numpy as np

from tenset.frontend.facts import require, require_equal
from tenset.frontend.tensor import Shape, Tensor, axes_of, put
from tenset.frontend.translate.elementwise import convert, less, maximum, select
from tenset.frontend.translate.gather import depth_of, require_inside, take
from tenset.frontend.translate.indices import (
    along_axes,
    note_limit,
    out_of_range,
    require_index_type,
    wrapped,
)
from tenset.frontend.translate.natives import call
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import BOOL, FLOAT64, INT32, INT64
from tenset.program.expression import Expression, all_of, apply, cast
from tenset.program.index import Index
from tenset.program.natives.elements import type_number
from tenset.program.natives.scatter import REDUCTIONS
from tenset.program.size import at_most, greatest, is_open, least

_ON_BOOLS = {"add": "max", "mul": "min"}


def _require_updates(x: Tensor, updates: Tensor, shape: Shape) -> None:
    why = f"its updates are {updates.dtype} {list(updates.shape)}, not {x.dtype} {list(shape)}"
    require(updates.rank == len(shape) and updates.dtype == x.dtype, why)
    for own, size in zip(updates.shape, shape, strict=True):
        require_equal(own, size, why)


def _is_gather(site: Site, covered: int) -> bool:
    """Whether it is known at import which update lands on each place among the first axes."""
    is_plain = site.attribute("reduction", "none") == "none" and covered > 0
    return is_plain and site[1].is_constant and not is_open(*site[0].shape[:covered])


def _as_gather(site: Site, targets: tuple[np.ndarray, ...]) -> Tensor:
    builder, x, covered = site.builder, site[0], len(targets)
    sources = np.full(x.shape[:covered], -1, np.int32)
    sources[targets] = np.arange(targets[0].size).reshape(targets[0].shape)
    updates = site[2].reshape((targets[0].size, *x.shape[covered:]))
    written = builder.constant((sources >= 0).reshape(sources.shape + (1,) * (x.rank - covered)))
    return builder.map(
        "scatter",
        select,
        written,
        take(builder, updates, builder.constant(np.maximum(sources, 0)), 0),
        x,
    )


def _natively(
    site: Site,
    name: str,
    indices: Tensor,
    updates: Tensor,
    numbers: Sequence[int],
    lengths: Sequence[int],
) -> Tensor:
    """`lengths` are those of the axes that are indexed."""
    builder, x, reduction = site.builder, site[0], site.attribute("reduction", "none")
    require(reduction in (*REDUCTIONS, "mean"), f"its reduction is {reduction}")
    require_index_type(indices)
    if lengths:
        note_limit(builder, indices, least(*lengths))

    def scattered(data: Tensor, rows: Tensor, how: str) -> Tensor:
        return call(
            builder,
            name,
            [data, convert(builder, indices, INT64), rows],
            [(x.shape, data.dtype)],
            [type_number(data.dtype), REDUCTIONS.index(how), x.size, *numbers],
            error=out_of_range(builder, indices, along_axes(lengths)),
        )[0]

    if reduction != "mean":
        return scattered(
            x, updates, _ON_BOOLS.get(reduction, reduction) if x.dtype == BOOL else reduction
        )
    wide = FLOAT64 if x.dtype.is_float else x.dtype if x.dtype.bits == 64 else INT64
    one, divide = builder.constant(1, wide), "div" if wide.is_float else "floordiv"
    totals = scattered(convert(builder, x, wide), convert(builder, updates, wide), "add")
    counts = scattered(one.broadcast(x.shape), one.broadcast(updates.shape), "add")
    return builder.map(
        "mean", lambda total, n: cast(apply(divide, total, maximum(n, 1)), x.dtype), totals, counts
    )


def _scatter_nd(site: Site) -> Tensor:
    x, indices, updates = site.tensors
    depth = depth_of(indices, x.rank)
    _require_updates(x, updates, indices.shape[:-1] + x.shape[depth:])
    if not updates.size:
        return x
    if _is_gather(site, depth):
        return _as_gather(site, tuple(map(wrapped, np.moveaxis(indices.value, -1, 0), x.shape)))
    width, count, lengths = (
        math.prod(x.shape[depth:]),
        math.prod(indices.shape[:-1]),
        x.shape[:depth],
    )
    return _natively(site, "scatter_nd", indices, updates, [width, count, depth, *lengths], lengths)


def _scatter_elements(site: Site) -> Tensor:
    (x, indices, updates), axis = site.tensors, site.axis(0)
    _require_updates(x, updates, indices.shape)
    require_inside(indices, x, axis)
    if not updates.size:
        return x
    if _is_gather(site, x.rank):
        grid = list(np.indices(indices.shape))
        return _as_gather(site, put(grid, axis, wrapped(indices.value, x.shape[axis])))
    # Exporters expand one index over a whole row, which can then be moved at once.
    rank = x.rank
    while (
        rank - 1 > axis
        and indices.shape[rank - 1] == x.shape[rank - 1]
        and axes_of(indices.shape)[rank - 1] not in indices.offset.variables
    ):
        rank -= 1
    indices = indices.view(indices.shape[:rank], lambda *at: (*at, *[Index()] * (x.rank - rank)))
    numbers = [math.prod(x.shape[rank:]), axis, rank, *x.shape[:rank], *indices.shape]
    return _natively(site, "scatter_elements", indices, updates, numbers, [x.shape[axis]])


def _tensor_scatter(site: Site) -> Tensor:
    builder, cache, axis = site.builder, site[0], site.axis(-2)
    update, mode = builder.dense(site[1]), site.attribute("mode", "linear")
    require(axis > 0, "its axis is the batch's")
    require(mode in ("linear", "circular"), f"its mode is {mode}")
    room, length = cache.shape[axis], update.shape[axis]
    _require_updates(cache, update, put(cache.shape, axis, length))
    require(at_most(length, room), f"an update of {length} does not fit a cache of {room}")
    starts = site.optional(2) or builder.constant(0, INT64).broadcast(cache.shape[:1])
    why = f"{list(starts.shape)} write indices do not fit {list(cache.shape)}"
    require(starts.rank == 1, why)
    require_equal(starts.size, cache.shape[0], why)
    if not update.size:
        return cache
    if mode == "circular":
        starts = builder.map("wrap", lambda i: apply("floormod", i, greatest(room, 1)), starts)
    elif site.optional(2):
        last = room - length
        error = out_of_range(builder, starts, f"from 0 to {last}")
        outside = builder.map("outside", lambda i: apply("or", less(i, 0), less(last, i)), starts)
        builder.require_zero(outside, error)
        note_limit(builder, starts, last + 1)

    def element(*at: Index) -> Expression:
        place = apply("sub", at[axis], cast(starts(at[0]), INT32))
        if mode == "circular":
            place = select(less(place, 0), apply("add", place, room), place)
        is_new = all_of(apply("le", 0, place), less(place, length))
        return apply("if", is_new, update(*put(at, axis, place)), cache(*at))

    return builder.compute("scatter", cache.shape, element, cache.order)


def _max_unpool(site: Site) -> Tensor:
    """An index counts through the whole output, batch and channels included."""
    builder, x, kernel = site.builder, site[0], site.attribute("kernel_shape")
    rank = len(kernel)
    strides, pads = site.attribute("strides", [1] * rank), site.attribute("pads", [0] * 2 * rank)
    require(x.rank == rank + 2, f"a kernel of {kernel} does not fit {list(x.shape)}")
    _require_updates(x, x, site[1].shape)
    shape = x.shape[:2] + tuple(
        (x.shape[2 + at] - 1) * strides[at] + kernel[at] - pads[at] - pads[rank + at]
        for at in range(rank)
    )
    shape = tuple(site.numbers(2, "output_shape", shape))
    zeros = builder.constant(0, x.dtype).broadcast(shape)
    note_limit(builder, site[1], zeros.size)
    # None counts from the end.
    places = builder.map(
        "places", lambda i: select(less(i, 0), zeros.size, cast(i, INT64)), site[1]
    )
    return call(
        builder,
        "scatter_nd",
        [zeros, places, x],
        [(shape, x.dtype)],
        [type_number(x.dtype), REDUCTIONS.index("none"), zeros.size, 1, x.size, 1, zeros.size],
        error=out_of_range(builder, site[1], f"from 0 to {zeros.size - 1}"),
    )[0]


TRANSLATORS: dict[str, Translator] = {
    "MaxUnpool": _max_unpool,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
}

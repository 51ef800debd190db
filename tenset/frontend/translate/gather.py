"""Operators that index one tensor by another, or find such indices."""

from collections.abc import Callable, Sequence

import numpy as np

from tenset.frontend.builder import Builder, Element
from tenset.frontend.facts import current, require
from tenset.frontend.size_values import MOST_ELEMENTS
from tenset.frontend.tensor import Tensor, Window, put
from tenset.frontend.translate.elementwise import add, clamp, less, select
from tenset.frontend.translate.site import Site, Translator, from_front
from tenset.program.dtype import INT32, INT64
from tenset.program.expression import Expression, Load, Operation, apply, cast
from tenset.program.index import Index, linear_sum
from tenset.program.size import at_most, below, is_open


def _wrapped(indices: np.ndarray, size: int) -> np.ndarray:
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise ValueError(f"index {outside[0]} is outside an axis of length {size}")
    return np.where(indices < 0, indices + size, indices).astype(np.int32)


def _is_cast_input(builder: Builder, buffer: str) -> bool:
    """Whether it is an input of a type that ONNX takes for no index, converted to one."""
    match buffer in builder.drafts and builder.drafts[buffer].stage.body:
        case Operation("cast", (Load() as load,)) if load.dtype not in (INT32, INT64):
            return load.dtype.is_integer and Window.of(load).buffer not in builder.drafts
    return False


def _checked(builder: Builder, indices: Tensor, size: int) -> Element:
    """The indices as safe int32s. One that is out of range ends the run before it is used."""
    if indices.dtype not in (INT32, INT64):
        raise ValueError(f"its indices are {indices.dtype}")
    if indices.is_constant and not is_open(size):
        table = builder.constant(_wrapped(indices.value, size))
        return table if table.size > 1 else lambda *at: Index(int(table.value.sum()))
    if (known := builder.known(indices)) and len(known) <= MOST_ELEMENTS:
        for each in known:
            why = f"index {each} is outside an axis of length {size}"
            require(below(each, size), why)
            require(at_most(-size, each), why)
        places = [current(each + size * below(each, 0)) for each in known]
        listed = builder.sizes(places, indices.shape, INT32)
        return listed if len(places) > 1 else lambda *at: Index(places[0])
    if not size:
        raise ValueError("it indexes an empty tensor")
    buffer, sources = indices.window.buffer, builder.inputs_behind(indices)
    subject = "in" if sources == [buffer] else "computed from"
    flags = builder.map(
        "outside", lambda i: cast(apply("or", less(i, -size), apply("le", size, i)), INT32), indices
    )
    builder.require_zero(
        flags,
        f"an index {subject} input {', '.join(map(repr, sources))} is out "
        f"of range; it must be from {-size} to {size - 1}",
    )
    if not is_open(size) and (sources == [buffer] or _is_cast_input(builder, buffer)):
        builder.index_limits[sources[0]] = min(size, builder.index_limits.get(sources[0], size))

    def index(*at: Index) -> Expression:
        given = indices(*at)
        return cast(clamp(select(less(given, 0), add(given, size), given), 0, size - 1), INT32)

    return index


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
    is_fixed = indices.is_constant and not is_open(x.shape[axis])
    if is_fixed and (line := _as_progression(_wrapped(indices.value, x.shape[axis]))):
        return x.view(shape, lambda *at: (*at[:axis], line(*at[axis:end]), *at[end:]))
    index = _checked(builder, indices, x.shape[axis])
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


def _gather_elements(site: Site) -> Tensor:
    x, axis, shape = site.builder.dense(site[0]), site.axis(0), site[1].shape
    if any(a > b for a, b in zip(put(shape, axis), put(x.shape, axis), strict=True)):
        raise ValueError(f"indices of shape {list(shape)} do not fit {list(x.shape)}")
    index = _checked(site.builder, site[1], x.shape[axis])
    return site.builder.compute("gather", shape, lambda *at: x(*put(at, axis, index(*at))))


def _gather_nd(site: Site) -> Tensor:
    x, indices, batch = site.builder.dense(site[0]), site[1], site.attribute("batch_dims", 0)
    last, depth = indices.rank - 1, indices.shape[-1]
    if indices.shape[:batch] != x.shape[:batch]:
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")
    columns = [
        _checked(site.builder, indices.slice(last, range(n, n + 1)), x.shape[batch + n])
        for n in range(depth)
    ]
    shape = indices.shape[:-1] + x.shape[batch + depth :]
    return site.builder.compute(
        "gather",
        shape,
        lambda *at: x(
            *at[:batch], *(column(*at[:last], Index()) for column in columns), *at[last:]
        ),
    )


def _scatter(site: Site, targets: tuple[np.ndarray, ...], covered: int) -> Tensor:
    """As a gather: each place among the first `covered` axes knows which update lands on it."""
    if site.attribute("reduction", "none") != "none":
        raise ValueError("it reduces")
    builder, x = site.builder, site[0]
    if not targets[0].size:
        return x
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


def _scatter_nd(site: Site) -> Tensor:
    columns = np.moveaxis(site.value(1, "indices"), -1, 0)
    return _scatter(site, tuple(map(_wrapped, columns, site[0].shape)), len(columns))


def _scatter_elements(site: Site) -> Tensor:
    indices, axis = site.value(1, "indices"), site.axis(0)
    grid = list(np.indices(indices.shape))
    return _scatter(site, put(grid, axis, _wrapped(indices, site[0].shape[axis])), site[0].rank)


def _one_hot(site: Site) -> Tensor:
    builder, indices, depth = site.builder, site[0], int(site.value(1, "depth").item())
    axis = from_front(site.attribute("axis", -1), indices.rank + 1)
    off, on = (site[2].slice(0, range(n, n + 1)) for n in (0, 1))
    classes = builder.constant(np.arange(depth), INT64).along(axis, indices.rank + 1)
    chosen = builder.map(
        "one_hot",
        lambda i, c: apply("or", *(apply("eq", cast(i, INT64), c - n) for n in (0, depth))),
        indices.reshape((*indices.shape[:axis], 1, *indices.shape[axis:])),
        classes,
    )
    return builder.map("one_hot", select, chosen, on, off)


def _top_k(site: Site) -> list[Tensor]:
    builder, x, axis = site.builder, site.builder.dense(site[0]), site.axis(-1)
    (count,), length = np.ravel(site.numbers(1, "k")).tolist(), x.shape[axis]
    if not 0 <= count <= length:
        raise ValueError(f"it takes {count} of {length}")
    places = builder.routine(
        "largest" if site.attribute("largest", 1) else "smallest", x, axis, count
    )
    shape = places.shape
    return [
        builder.compute("top", shape, lambda *at: x(*put(at, axis, places(*at))), x.order),
        builder.map("cast", lambda place: cast(place, INT64), places),
    ]


TRANSLATORS: dict[str, Translator] = {
    "Gather": lambda site: take(site.builder, site[0], site[1], site.axis(0)),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TopK": _top_k,
}

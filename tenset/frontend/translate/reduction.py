"""Reductions and softmax, as the maps and reductions that fusion joins again."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tenset.frontend.builder import Builder, Element
from tenset.frontend.facts import require
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.axes import flags_by_axis, selected, without_axes
from tenset.frontend.translate.elementwise import (
    absolute,
    add,
    clamp,
    div,
    exp,
    less,
    mul,
    select,
    sub,
)
from tenset.frontend.translate.site import Site, Translator, from_front
from tenset.program.dtype import BOOL, FLOAT32, FLOAT64, INT32, INT64
from tenset.program.expression import Expression, all_of, apply, cast
from tenset.program.index import Index
from tenset.program.size import below, either, equal, greatest, is_open

Axes = Sequence[int]
Reduction = Callable[[Builder, Tensor, Axes], Tensor]


def _square(x: Expression) -> Expression:
    return mul(x, x)


def _function_of_sum(name: str, term: Element | None = None) -> Reduction:
    """Integers take float64 throughout, as their sum may overflow where the result does not."""

    def reduce(builder: Builder, x: Tensor, axes: Axes) -> Tensor:
        dtype = x.dtype
        if not dtype.is_float:
            x = builder.map("cast", lambda v: cast(v, FLOAT64), x)
        return _reduction("sum", term, lambda v: cast(apply(name, v), dtype))(builder, x, axes)

    return reduce


def _reduction(
    reducer: str, before: Element | None = None, after: Element | None = None
) -> Reduction:
    def reduce(builder: Builder, x: Tensor, axes: Axes) -> Tensor:
        if x.dtype == BOOL:
            counts = reduce(builder, builder.map("cast", lambda v: cast(v, INT32), x), axes)
            return builder.map("cast", lambda v: less(0, v), counts)
        x = builder.reduce(reducer, builder.map("term", before, x) if before else x, axes, reducer)
        return builder.map("result", after, x) if after else x

    return reduce


def mean_of(builder: Builder, x: Tensor, axes: Axes) -> Tensor:
    """In 64 bits, so that the mean of equal numbers is that number, however many they are."""
    count = greatest(math.prod(x.shape[axis] for axis in axes), 1)
    if x.dtype.is_integer and x.dtype.bits == 64:  # none is wider: sum quotients and rests apart
        wholes, rests = (
            builder.reduce("sum", x, axes, term=lambda v, name=name: apply(name, v, count))
            for name in ("floordiv", "floormod")
        )
        return builder.map("mean", partial(_towards_zero, count), wholes, rests)
    wide = FLOAT64 if x.dtype.is_float else INT64
    total = builder.reduce("sum", x, axes, term=lambda v: cast(v, wide))
    return builder.map("mean", lambda v: cast(v / count, x.dtype), total)


def _towards_zero(count: int, whole: Expression, rest: Expression) -> Expression:
    """whole + rest / count, for a rest that is not negative."""
    floor = add(whole, div(rest, count))
    return add(floor, cast(all_of(less(floor, 0), less(0, apply("mod", rest, count))), floor.dtype))


def mean_square(builder: Builder, x: Tensor, axes: Axes) -> Tensor:
    """Its terms cannot cancel, so 32 bits do."""
    count = math.prod(x.shape[axis] for axis in axes)
    return builder.map("mean", lambda v: v / count, REDUCTIONS["SumSquare"](builder, x, axes))


def _log_sum_exp(builder: Builder, x: Tensor, axes: Axes) -> Tensor:
    dtype, real = x.dtype, x.dtype if x.dtype.is_float else FLOAT64
    limit = (dtype if dtype.is_float else FLOAT32).largest
    peak = builder.reduce("max", x, axes, "max")
    peak = builder.map("finite", lambda v: clamp(cast(v, real), -limit, limit), peak)
    powers = builder.map("exp", lambda v, m: exp(sub(cast(v, real), m)), x, peak)
    total = builder.reduce("sum", powers, axes)
    return builder.map("log", lambda v, m: cast(add(apply("log", v), m), dtype), total, peak)


def _without(site: Site, x: Tensor, axes: Axes) -> Tensor:
    return x if site.attribute("keepdims", 1) else without_axes(site.builder, x, axes)


def _reduce(reduction: Reduction, site: Site) -> Tensor:
    x, axes = site[0], site.numbers(1, "axes", ())
    if is_open(*axes):
        return _without(site, _over_open_axes(reduction, site.builder, x, axes), axes)
    axes = sorted({from_front(axis, x.rank) for axis in axes})
    if not axes and not site.attribute("noop_with_empty_axes", 0):
        axes = list(range(x.rank))
    return _without(site, reduction(site.builder, x, axes), axes)


def _over_open_axes(reduction: Reduction, builder: Builder, x: Tensor, axes: Axes) -> Tensor:
    """Each axis becomes two, one that stays and one that is reduced. One of them has length 1."""
    flags = [either(*each) for each in flags_by_axis(axes, x.rank, may_repeat=True)]
    pairs = list(zip(flags, x.shape, strict=True))
    kept = [selected([flag], [1], size) for flag, size in pairs]
    if not x.size:  # so either the result is empty too, or all of it is a reduction of nothing
        return (
            reduction(builder, builder.empty((0,), x.dtype), [0]).reshape(()).broadcast(tuple(kept))
        )
    reduced = [selected([flag], [size], 1) for flag, size in pairs]
    both = x.view(kept + reduced, lambda *at: map(Index.__add__, at, at[x.rank :]))
    return reduction(builder, both, range(x.rank, 2 * x.rank)).reshape(kept)


def _global_pool(reduction: Reduction, site: Site) -> Tensor:
    return reduction(site.builder, site[0], range(2, site[0].rank))


def _position_of(builder: Builder, x: Tensor, axis: int, reducer: str, last: bool) -> Tensor:
    """Of the first or last element that equals the extreme, as int32.

    As in ONNX Runtime, a NaN is passed over unless it comes first. The result is then off the axis:
    its length, or else -1.
    """
    length, worst = x.shape[axis], -math.inf if reducer == "max" else math.inf

    def number(v: Expression) -> Expression:
        return select(apply("eq", v, v), v, worst) if x.dtype.is_float else v

    def place(*at: Index) -> Expression:
        value = x(*at)
        found = select(apply("eq", value, best(*at)), at[axis], 0 if last else length - 1)
        if not x.dtype.is_float:
            return found
        starts_with_nan = apply("and", less(at[axis], 1), apply("ne", value, value))
        return select(starts_with_nan, length if last else -1, found)

    best = builder.reduce(reducer, x, [axis], reducer, number).broadcast(x.shape)
    places = builder.compute("place", x.shape, place, x.order)
    return builder.reduce("position", places, [axis], "max" if last else "min")


def _arg(reducer: str, site: Site) -> Tensor:
    axis, last = site.axis(0), site.attribute("select_last_index", 0)
    is_unasked = either(*(equal(size, 0) for size in put(site[0].shape, axis)))
    require(either(below(0, site[0].shape[axis]), is_unasked), "it searches an empty axis")

    def position(v: Expression) -> Expression:
        is_off = apply("eq", v, site[0].shape[axis] if last else -1)
        return cast(select(is_off, 0, v), INT64)

    found = _position_of(site.builder, site[0], axis, reducer, last)
    return _without(site, site.builder.map("cast", position, found), [axis])


def _softmax_axes(site: Site) -> Axes:
    return [site.axis(-1)] if site.opset >= 13 else range(site.axis(1), site[0].rank)


def _softmax(site: Site) -> Tensor:
    builder, x, axes = site.builder, site[0], _softmax_axes(site)
    powers = builder.map("exp", lambda v, m: exp(v - m), x, builder.reduce("max", x, axes, "max"))
    # The only powers that are exact are 0 and 1, and for those this gives the quotient itself.
    scale = builder.map("reciprocal", partial(div, 1), builder.reduce("sum", powers, axes))
    return builder.map("softmax", mul, powers, scale)


def _log_softmax(site: Site) -> Tensor:
    builder, x, axes = site.builder, site[0], _softmax_axes(site)
    x = builder.map("shifted", sub, x, builder.reduce("max", x, axes, "max"))
    total = _reduction("sum", exp, partial(apply, "log"))(builder, x, axes)
    return builder.map("log_softmax", sub, x, total)


def _hardmax(site: Site) -> Tensor:
    shape, axes = site[0].shape, _softmax_axes(site)
    x = site[0].reshape(
        (*shape[: axes[0]], math.prod(shape[axis] for axis in axes), *shape[axes[-1] + 1 :])
    )
    found = _position_of(site.builder, x, axes[0], "max", False).broadcast(x.shape)
    return site.builder.compute(
        "hardmax", x.shape, lambda *at: cast(apply("eq", found(*at), at[axes[0]]), x.dtype), x.order
    ).reshape(shape)


def _cumulative(reducer: str, site: Site) -> Tensor:
    builder, x = site.builder, site[0]
    (axis,) = site.numbers(1, "axis", count=1)
    axis = from_front(axis, x.rank)
    length = x.shape[axis]
    if not x.size:
        return x
    direction = (length - 1, length, -1) if site.attribute("reverse", 0) else (0, length, 1)
    x = terms = x.part(axis, *direction)
    if site.attribute("exclusive", 0):

        def earlier(*at: Index) -> Expression:
            before = terms(*put(at, axis, at[axis] - 1))
            return apply("if", less(0, at[axis]), before, int(reducer == "prod"))

        x = builder.compute("shifted", x.shape, earlier, x.order)
    return builder.routine(f"running_{reducer}", x, axis, length).part(axis, *direction)


REDUCTIONS: dict[str, Reduction] = {
    "L1": _reduction("sum", absolute),
    "L2": _function_of_sum("sqrt", _square),
    "LogSum": _function_of_sum("log"),
    "LogSumExp": _log_sum_exp,
    "Max": _reduction("max"),
    "Mean": mean_of,
    "Min": _reduction("min"),
    "Prod": _reduction("prod"),
    "Sum": _reduction("sum"),
    "SumSquare": _reduction("sum", _square),
}
TRANSLATORS: dict[str, Translator] = {
    **{f"Reduce{name}": partial(_reduce, reduction) for name, reduction in REDUCTIONS.items()},
    "ArgMax": partial(_arg, "max"),
    "ArgMin": partial(_arg, "min"),
    "CumProd": partial(_cumulative, "prod"),
    "CumSum": partial(_cumulative, "sum"),
    "GlobalAveragePool": partial(_global_pool, mean_of),
    "GlobalMaxPool": partial(_global_pool, REDUCTIONS["Max"]),
    "Hardmax": _hardmax,
    "LogSoftmax": _log_softmax,
    "Softmax": _softmax,
}

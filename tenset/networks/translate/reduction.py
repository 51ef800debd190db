"""Reductions, softmax and normalizations, as the maps and reductions that fusion joins again."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tenset.networks.builder import Builder, Element
from tenset.networks.tensor import Tensor, put
from tenset.networks.translate.elementwise import (
    absolute,
    add,
    div,
    exp,
    maximum,
    minimum,
    mul,
    scale_and_shift,
    select,
    sub,
)
from tenset.networks.translate.site import Site, Translator, from_front
from tenset.program.expression import Constant, Expression, all_of, apply, cast
from tenset.program.index import Index

Axes = Sequence[int]
Reduction = Callable[[Builder, Tensor, Axes], Tensor]


def _square(x: Expression) -> Expression:
    return mul(x, x)


def _in_float(name: str) -> Element:
    return lambda x: cast(apply(name, cast(x, "float32")), x.dtype)


def _reduction(
    reducer: str, before: Element | None = None, after: Element | None = None
) -> Reduction:
    def reduce(builder: Builder, x: Tensor, axes: Axes) -> Tensor:
        if x.dtype == "bool":
            counts = reduce(builder, builder.map("cast", lambda v: cast(v, "int32"), x), axes)
            return builder.map("cast", lambda v: apply("ne", v, 0), counts)
        x = builder.reduce(reducer, builder.map("term", before, x) if before else x, axes, reducer)
        return builder.map("result", after, x) if after else x

    return reduce


def _mean(builder: Builder, x: Tensor, axes: Axes) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    return builder.map(
        "mean",
        lambda v: v * (1 / count) if x.dtype == "float32" else v / count,
        builder.reduce("sum", x, axes),
    )


def _log_sum_exp(builder: Builder, x: Tensor, axes: Axes) -> Tensor:
    peak = builder.map(
        "finite", lambda v: minimum(maximum(v, -3e38), 3e38), builder.reduce("max", x, axes, "max")
    )
    total = builder.reduce("sum", builder.map("exp", lambda v, m: exp(v - m), x, peak), axes)
    return builder.map("log", lambda v, m: add(apply("log", v), m), total, peak)


def _without(site: Site, x: Tensor, axes: Axes) -> Tensor:
    if site.attribute("keepdims", 1):
        return x
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


def _reduce(reduction: Reduction, site: Site) -> Tensor:
    x = site[0]
    axes = sorted({from_front(axis, x.rank) for axis in site.numbers(1, "axes", ())})
    if not axes and not site.attribute("noop_with_empty_axes", 0):
        axes = list(range(x.rank))
    return _without(site, reduction(site.builder, x, axes), axes)


def _global_pool(reduction: Reduction, site: Site) -> Tensor:
    return reduction(site.builder, site[0], range(2, site[0].rank))


def _position_of(builder: Builder, x: Tensor, axis: int, reducer: str, last: bool) -> Tensor:
    """Of the first or last element that equals the extreme, as int32."""
    best = builder.reduce(reducer, x, [axis], reducer).broadcast(x.shape)
    miss = 0 if last else x.shape[axis] - 1
    places = builder.compute(
        "place",
        x.shape,
        lambda *at: select(apply("eq", x(*at), best(*at)), at[axis], miss),
        x.order,
    )
    return builder.reduce("position", places, [axis], "max" if last else "min")


def _arg(reducer: str, site: Site) -> Tensor:
    axis, last = site.axis(0), site.attribute("select_last_index", 0)
    found = _position_of(site.builder, site[0], axis, reducer, last)
    return _without(site, site.builder.map("cast", lambda v: cast(v, "int64"), found), [axis])


def _softmax_axes(site: Site) -> Axes:
    return [site.axis(-1)] if site.opset >= 13 else range(site.axis(1), site[0].rank)


def _softmax(site: Site) -> Tensor:
    builder, x, axes = site.builder, site[0], _softmax_axes(site)
    powers = builder.map("exp", lambda v, m: exp(v - m), x, builder.reduce("max", x, axes, "max"))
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


def _inverse_root(site: Site, variance: Tensor) -> Tensor:
    epsilon = site.attribute("epsilon", 1e-5)
    return site.builder.map("inverse_root", lambda v: div(1, apply("sqrt", v + epsilon)), variance)


def _standardize(site: Site, x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the reciprocal of the deviation."""
    builder = site.builder
    mean = _mean(builder, x, axes)
    centered = builder.map("centered", sub, x, mean)
    scale = _inverse_root(site, _mean(builder, builder.map("square", _square, centered), axes))
    return builder.map("normalized", mul, centered, scale), mean, scale


def _layer_norm(site: Site) -> list[Tensor]:
    x, mean, scale = _standardize(site, site[0], range(site.axis(-1), site[0].rank))
    return [scale_and_shift(site.builder, x, site[1], site.optional(2)), mean, scale]


def _rms_norm(site: Site) -> Tensor:
    builder, x = site.builder, site[0]
    power = _mean(builder, builder.map("square", _square, x), range(site.axis(-1), x.rank))
    scale = _inverse_root(site, power)
    return builder.map("normalized", lambda v, r, s: v * r * s, x, scale, site[1])


def _group_norm(site: Site) -> Tensor:
    """Instance normalization too, with a group for each channel."""
    x = site[0]
    groups = site.attribute("num_groups", x.shape[1])
    grouped = x.reshape(put(x.shape, 1, groups, x.shape[1] // groups))
    result = _standardize(site, grouped, range(2, grouped.rank))[0]
    scale, shift = (
        site[n].reshape((groups, site[n].size // groups) + (1,) * (x.rank - 2)) for n in (1, 2)
    )
    return scale_and_shift(site.builder, result, scale, shift).reshape(x.shape)


def _batch_norm(site: Site) -> Tensor:
    if site.attribute("training_mode", 0):
        raise ValueError("it is in training mode")
    builder, x = site.builder, site[0]
    gamma, beta, mean, variance = (
        site[n].reshape(site[n].shape + (1,) * (x.rank - 1 - site[n].rank)) for n in (1, 2, 3, 4)
    )
    scale = builder.map("scale", mul, gamma, _inverse_root(site, variance))
    shift = builder.map("shift", lambda b, m, s: b - m * s, beta, mean, scale)
    return scale_and_shift(builder, x, scale, shift)


def _lp_norm(site: Site) -> Tensor:
    norm = _REDUCTIONS[f"L{site.attribute('p', 2)}"](site.builder, site[0], [site.axis(-1)])
    scale = site.builder.map("reciprocal", lambda v: select(apply("eq", v, 0), 0, 1 / v), norm)
    return site.builder.map("normalized", mul, site[0], scale)


def _local_response_norm(site: Site) -> Tensor:
    x, size = site[0], site.attribute("size")
    alpha, beta, bias = (
        site.attribute(name, default)
        for name, default in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0))
    )

    def neighbour(*at: Index) -> Expression:
        c = at[1] + at[-1] - (size - 1) // 2
        inside = all_of(apply("le", 0, c), apply("lt", c, x.shape[1]))
        return apply("if", inside, _square(x(*put(at[:-1], 1, c))), 0)

    total = site.builder.compute("sum", x.shape, neighbour, x.order, (size,), kind="window")
    return site.builder.map(
        "lrn", lambda v, s: v * exp(mul(apply("log", s * (alpha / size) + bias), -beta)), x, total
    )


def _cumulative(reducer: str, site: Site) -> Tensor:
    x = site.builder.affine(site[0], site[0].order)
    axis = from_front(site.value(1, "axis").item(), x.rank)
    test = "lt" if site.attribute("exclusive", 0) else "le"

    def term(*at: Index) -> Expression:
        pair = (at[axis], at[-1]) if site.attribute("reverse", 0) else (at[-1], at[axis])
        return select(
            apply(test, *pair),
            x(*put(at[:-1], axis, at[-1])),
            Constant(int(reducer == "prod"), x.dtype),
        )

    return site.builder.compute(
        f"cumulative_{reducer}", x.shape, term, x.order, (x.shape[axis],), reducer, "window"
    )


_REDUCTIONS: dict[str, Reduction] = {
    "L1": _reduction("sum", absolute),
    "L2": _reduction("sum", _square, _in_float("sqrt")),
    "LogSum": _reduction("sum", after=_in_float("log")),
    "LogSumExp": _log_sum_exp,
    "Max": _reduction("max"),
    "Mean": _mean,
    "Min": _reduction("min"),
    "Prod": _reduction("prod"),
    "Sum": _reduction("sum"),
    "SumSquare": _reduction("sum", _square),
}
TRANSLATORS: dict[str, Translator] = {
    **{f"Reduce{name}": partial(_reduce, reduction) for name, reduction in _REDUCTIONS.items()},
    "ArgMax": partial(_arg, "max"),
    "ArgMin": partial(_arg, "min"),
    "BatchNormalization": _batch_norm,
    "CumProd": partial(_cumulative, "prod"),
    "CumSum": partial(_cumulative, "sum"),
    "GlobalAveragePool": partial(_global_pool, _mean),
    "GlobalMaxPool": partial(_global_pool, _REDUCTIONS["Max"]),
    "GroupNormalization": _group_norm,
    "Hardmax": _hardmax,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _log_softmax,
    "LpNormalization": _lp_norm,
    "LRN": _local_response_norm,
    "RMSNormalization": _rms_norm,
    "Softmax": _softmax,
}

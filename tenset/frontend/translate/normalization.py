"""Normalizations, as the maps and reductions that fusion joins again."""

from functools import partial

from tenset.frontend.facts import require_equal
from tenset.frontend.ports import dtype_name
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.elementwise import (
    add,
    convert,
    div,
    folded_scale_and_shift,
    mul,
    scale_and_shift,
    select,
    sub,
)
from tenset.frontend.translate.reduction import REDUCTIONS, Axes, mean_of, mean_square
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import DType
from tenset.program.expression import Expression, apply, cast, within
from tenset.program.index import Index
from tenset.program.size import is_open


def _deviation(site: Site, variance: Tensor) -> Tensor:
    epsilon = site.attribute("epsilon", 1e-5)
    return site.builder.map("deviation", lambda v: apply("sqrt", v + epsilon), variance)


def _standardize(site: Site, x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the deviation."""
    builder = site.builder
    mean = mean_of(builder, x, axes)
    centered = builder.map("centered", sub, x, mean)
    deviation = _deviation(site, mean_square(builder, centered, axes))
    return builder.map("normalized", div, centered, deviation), mean, deviation


def _require_fit(x: Tensor, *factors: Tensor | None) -> None:
    """They broadcast only towards `x`, which teaches more than broadcasting both ways."""
    for factor in filter(None, factors):
        if is_open(*x.shape, *factor.shape):
            factor.broadcast(x.shape)


def _require_channels(x: Tensor, *factors: Tensor) -> None:
    for factor in factors:
        if x.rank > 1 and factor.rank and is_open(x.shape[1], factor.shape[0]):
            why = f"shape {list(x.shape)} does not have {factor.shape[0]} channels"
            require_equal(x.shape[1], factor.shape[0], why)


def _layer_norm(site: Site) -> list[Tensor]:
    _require_fit(site[0], site[1], site.optional(2))
    x, mean, deviation = _standardize(site, site[0], range(site.axis(-1), site[0].rank))
    inverse = site.builder.map("reciprocal", partial(div, 1), deviation)
    stash = DType(dtype_name(site.attribute("stash_type", 1)))
    statistics = (convert(site.builder, each, stash) for each in (mean, inverse))
    return [scale_and_shift(site.builder, x, site[1], site.optional(2)), *statistics]


def _rms_norm(site: Site) -> Tensor:
    builder, x = site.builder, site[0]
    _require_fit(x, site[1])
    root = _deviation(site, mean_square(builder, x, range(site.axis(-1), x.rank)))
    return builder.map("normalized", lambda v, r, s: mul(cast(v / r, s.dtype), s), x, root, site[1])


def _group_norm(site: Site) -> Tensor:
    """Instance normalization too, with a group for each channel."""
    x = site[0]
    groups = site.attribute("num_groups", x.shape[1])
    if site.node.op_type == "InstanceNormalization" or site.opset >= 21:
        _require_channels(x, site[1], site[2])
    if not x.size:
        return x
    grouped = x.reshape(put(x.shape, 1, groups, x.shape[1] // groups))
    result = _standardize(site, grouped, range(2, grouped.rank))[0]
    scale, shift = (
        site[n].reshape((groups, site[n].size // groups) + (1,) * (x.rank - 2)) for n in (1, 2)
    )
    return scale_and_shift(site.builder, result, scale, shift).reshape(x.shape)


def _batch_norm(site: Site) -> Tensor | list[Tensor]:
    builder, x = site.builder, site[0]
    _require_channels(x, *site.tensors[1:])
    gamma, beta, mean, variance = (
        convert(builder, each, x.dtype).reshape(each.shape + (1,) * (x.rank - 1 - each.rank))
        for each in site.tensors[1:]
    )
    if site.attribute("training_mode", 0):
        return _batch_norm_in_training(site, gamma, beta)
    scale = builder.map("scale", lambda g, d: g * (1 / d), gamma, _deviation(site, variance))
    shift = builder.map("shift", lambda b, m, s: b - m * s, beta, mean, scale)
    return folded_scale_and_shift(builder, x, scale, shift)


def _batch_norm_in_training(site: Site, gamma: Tensor, beta: Tensor) -> list[Tensor]:
    """By the batch's own mean and variance, which also move the running ones."""
    builder, x, momentum = site.builder, site[0], site.attribute("momentum", 0.9)
    axes = [axis for axis in range(x.rank) if axis != 1]
    normalized, mean, _ = _standardize(site, x, axes)
    variance = mean_square(builder, builder.map("centered", sub, x, mean), axes)

    def moved(old: Expression, new: Expression) -> Expression:
        return add(mul(old, momentum), mul(cast(new, old.dtype), 1 - momentum))

    running = (
        builder.map("running", moved, old, new.reshape(old.shape))
        for old, new in ((site[3], mean), (site[4], variance))
    )
    return [scale_and_shift(builder, normalized, gamma, beta), *running]


def _lp_norm(site: Site) -> Tensor:
    norm = REDUCTIONS[f"L{site.attribute('p', 2)}"](site.builder, site[0], [site.axis(-1)])
    return site.builder.map(
        "normalized", lambda v, n: select(apply("eq", n, 0), 0, v / n), site[0], norm
    )


def _local_response_norm(site: Site) -> Tensor:
    x, size = site[0], site.attribute("size")
    alpha, beta, bias = (
        site.attribute(name, default)
        for name, default in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0))
    )

    def neighbour(*at: Index) -> Expression:
        c = at[1] + at[-1] - (size - 1) // 2
        value = x(*put(at[:-1], 1, c))
        return apply("if", within([c], [x.shape[1]]), mul(value, value), 0)

    total = site.builder.compute("sum", x.shape, neighbour, x.order, (size,), kind="window")
    return site.builder.map(
        "lrn", lambda v, s: v / apply("pow", s * (alpha / size) + bias, beta), x, total
    )


TRANSLATORS: dict[str, Translator] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "LRN": _local_response_norm,
    "RMSNormalization": _rms_norm,
}

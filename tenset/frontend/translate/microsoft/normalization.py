"""Normalizations, with the sums and embeddings that come before them."""

from collections.abc import Callable
from functools import partial

from tenset.frontend.facts import require
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.delegation import standard, standard_results
from tenset.frontend.translate.elementwise import add, div, mul, scale_and_shift
from tenset.frontend.translate.gather import take
from tenset.frontend.translate.heads import require_shape
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import FLOAT32, INT32
from tenset.program.expression import Expression, apply, cast
from tenset.program.size import at_most

_EPSILON = 1e-12  # of the operators that were made for BERT


def _root_mean_square_norm(
    site: Site, x: Tensor, scale: Tensor, axis: int, epsilon: float
) -> list[Tensor]:
    """The result, and one over the root."""

    def inverse(mean: Expression) -> Expression:
        return cast(div(1, apply("sqrt", add(mean, epsilon))), FLOAT32)

    axes = site.builder.constant(range(axis, x.rank))
    mean = standard(site, "ReduceMean", site.builder.map("square", mul, x, x), axes)
    result = standard(site, "RMSNormalization", x, scale, axis=axis, epsilon=epsilon)
    return [result, site.builder.map("reciprocal", inverse, mean)]


def simplified_layer_norm(site: Site) -> list[Tensor]:
    epsilon = site.attribute("epsilon", 1e-5)
    return _root_mean_square_norm(site, site[0], site[1], site.axis(-1), epsilon)


def _skip_layer_norm(is_simplified: bool, site: Site) -> list[Tensor]:
    builder, x, skip, scale = site.builder, site[0], site[1], site[2]
    require(x.rank in (2, 3) and 2 <= skip.rank <= x.rank, "its inputs need 2 axes, or 3")
    require_shape(scale, "gamma", None)
    require_shape(x, "input", *x.shape[:-1], scale.size)
    require_shape(skip, "skip", *skip.shape[:-2], *x.shape[-2:])
    biased = scale_and_shift(builder, x, None, site.optional(3 if is_simplified else 4))
    total = builder.map("add", add, biased, skip.broadcast(x.shape))
    epsilon = site.attribute("epsilon", _EPSILON)
    if not is_simplified:
        shift = site.optional(3)
        normalized = standard_results(
            site, "LayerNormalization", total, scale, shift, epsilon=epsilon
        )
        return [*normalized, total]
    result, inverse = _root_mean_square_norm(site, total, scale, x.rank - 1, epsilon)
    return [result, builder.constant(0, FLOAT32).broadcast(inverse.shape), inverse, total]


def embed_layer_norm(
    site: Site, real: Callable[[int, Tensor], Tensor] = lambda number, rows: rows
) -> list[Tensor]:
    """`real` makes floats of the rows that were taken from the input of that number."""
    builder, ids, table = site.builder, site[0], site[3]
    require_shape(ids, "input_ids", None, None)
    batch, length = ids.shape
    segments, mask, positions = (site.optional(number) for number in (1, 7, 8))
    for name, x in (("segment_ids", segments), ("mask", mask)):
        if x:
            require_shape(x, name, batch, length)
    if positions:
        require_shape(positions, "position_ids", None, length)
        places = take(builder, table, positions, 0)
    else:
        why = f"it has {table.shape[0]} positions for a length of {length}"
        require(at_most(length, table.shape[0]), why)
        places = table.part(0, 0, length)
    words = real(2, take(builder, site[2], ids, 0))
    total = builder.map("add", add, words, real(3, places).broadcast(words.shape))
    if segments:
        total = builder.map("add", add, total, real(4, take(builder, site[4], segments, 0)))
    counts = builder.constant(0, INT32).broadcast((batch,))
    if mask:
        counts = builder.reduce("count", mask, [1], term=lambda v: cast(apply("eq", v, 1), INT32))
    epsilon = site.attribute("epsilon", _EPSILON)
    scale, shift = (real(number, site[number]) for number in (5, 6))
    result = standard(site, "LayerNormalization", total, scale, shift, epsilon=epsilon)
    return [result, counts.reshape((batch,)), total]


def _group_norm(site: Site) -> list[Tensor]:
    """SkipGroupNorm too, whose skip may have one value for each channel of an image."""
    builder, x, is_last = site.builder, site[0], site.attribute("channels_last", 1)
    require_shape(x, "X", None, None, None, None)
    axis = 3 if is_last else 1
    if skip := site.optional(3):
        if skip.rank == 2:
            skip = skip.reshape(
                (skip.shape[0], *(skip.shape[1] if a == axis else 1 for a in (1, 2, 3)))
            )
        bias = site.optional(4)
        biased = scale_and_shift(builder, x, None, bias and bias.along(axis, 4))
        x = builder.map("add", add, biased, skip.broadcast(x.shape))
    result = standard(
        site,
        "GroupNormalization",
        x.transpose((0, 3, 1, 2)) if is_last else x,
        site[1],
        site[2],
        num_groups=site.attribute("groups"),
        epsilon=site.attribute("epsilon", 1e-5),
    )
    if site.attribute("activation"):
        result = builder.map("silu", lambda v: mul(v, apply("sigmoid", v)), result)
    return [result.transpose((0, 2, 3, 1)) if is_last else result, x]


TRANSLATORS: dict[str, Translator] = {
    "EmbedLayerNormalization": embed_layer_norm,
    "GroupNorm": _group_norm,
    "SkipGroupNorm": _group_norm,
    "SkipLayerNormalization": partial(_skip_layer_norm, False),
    "SkipSimplifiedLayerNormalization": partial(_skip_layer_norm, True),
}

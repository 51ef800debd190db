"""Attention, MultiHeadAttention and RotaryEmbedding."""

from dataclasses import replace
from itertools import accumulate

from tenset.frontend.facts import current, require, require_equal
from tenset.frontend.tensor import Shape, Tensor, of_size
from tenset.frontend.translate.attention import extended, rotary_embedding
from tenset.frontend.translate.elementwise import add, less, mul, scale_and_shift, select
from tenset.frontend.translate.gather import take
from tenset.frontend.translate.heads import (
    Attended,
    Scoring,
    attend,
    joined_heads,
    require_shape,
    split_heads,
)
from tenset.frontend.translate.matmul import matmul
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import INT32
from tenset.program.expression import Constant, Expression, all_of, apply
from tenset.program.index import Index
from tenset.program.size import at_most, below, either, equal


def refuse_inputs(site: Site, **numbers: int) -> None:
    for name, number in numbers.items():
        if site.optional(number):
            raise NotImplementedError(f"its input `{name}` is not supported")


def _padding_bias(site: Site, mask: Tensor, shape: Shape) -> Tensor:
    """A mask has a flag for each key, or for each query and key. One of a single axis has the end
    of each entry's keys, and then perhaps their starts. It lowers scores, and hides nothing."""
    batch, _, length, key_count = shape
    penalty = Constant(site.attribute("mask_filter_value", -10000.0), site[0].dtype)
    if mask.rank == 1:
        has_starts = current(below(batch, mask.size) * equal(mask.size, 2 * batch))
        fits = either(*(equal(mask.size, size) for size in (batch, 2 * batch, 3 * batch + 2)))
        require(fits, f"its mask of {list(mask.shape)} does not fit a batch of {batch}")
    elif mask.rank == 2:
        flags = mask.broadcast((batch, key_count))
    elif mask.rank == 3:
        require_shape(mask, "mask", batch, length, key_count)
    else:
        raise NotImplementedError(f"a mask of {mask.rank} axes is not supported")

    def is_kept(b: Index, i: Index, j: Index) -> Expression:
        if mask.rank == 3:
            return less(0, mask(b, i, j))
        if mask.rank == 2 and mask.shape[1] == key_count:
            return less(0, flags(b, j))
        if mask.rank == 2:  # one of a single column stands for none
            return apply("or", less(0, flags(b, j)), less(of_size(mask.shape[1], INT32), 2))
        start = mul(mask(b + batch * has_starts), Index(has_starts)) if has_starts else Index()
        return all_of(apply("le", start, j), less(j, mask(b)))

    return site.builder.compute(
        "mask",
        (batch, 1, length if mask.rank == 3 else 1, key_count),
        lambda b, _, i, j: select(is_kept(b, i, j), 0, penalty),
    )


def _attended(
    site: Site, queries: Tensor, keys: Tensor, values: Tensor, past_length: int, mask: Tensor | None
) -> Attended:
    shape = (*queries.shape[:3], keys.shape[2])
    biases = [_padding_bias(site, mask, shape)] if mask else []
    if bias := site.optional(5):
        require_shape(bias, "attention_bias", None, None, *shape[2:])
        biases.append(bias)

    def visible(_: Index, i: Index, j: Index) -> Expression:
        """The last query sees every key, even where those are more than the queries."""
        is_earlier = apply("le", j, i + past_length)
        if shape[3] == past_length + shape[2]:
            return is_earlier
        return apply("or", is_earlier, apply("le", shape[2] - 1, i))

    scoring = Scoring(
        site.attribute("scale", 0.0),
        biases=biases,
        visible=visible if site.attribute("unidirectional", 0) else None,
        hidden_score=-queries.dtype.largest,
    )
    return attend(site.builder, queries, keys, values, scoring)


def _attention(site: Site) -> list[Tensor]:
    """It has its own projections, and one cache for keys and values."""
    builder, x, weights = site.builder, site[0], site[1]
    require_shape(weights, "weights", None, None)
    require_shape(x, "input", None, None, weights.shape[0])
    if bias := site.optional(2):
        require_shape(bias, "bias", weights.shape[1])
    projected = scale_and_shift(builder, matmul(builder, x, weights), None, bias)
    return attention_of_projections(replace(site, inputs=[projected, *site.inputs[1:]]))


def attention_of_projections(site: Site) -> list[Tensor]:
    """The rest of an Attention, whose first input has the queries, keys and values side by side."""
    for name in ("do_rotary", "past_present_share_buffer"):
        if site.attribute(name, 0):
            raise NotImplementedError(f"its attribute `{name}` is not supported")
    projected, past = site[0], site.optional(4)
    total = projected.shape[2]
    widths = site.attribute("qkv_hidden_sizes", None) or [total // 3] * 3
    require_equal(total, sum(widths), f"its `weights` have {total} columns, not {sum(widths)}")
    queries, keys, values = (
        split_heads(projected.part(2, start, width), site.attribute("num_heads"))
        for start, width in zip(accumulate(widths, initial=0), widths, strict=False)
    )
    presents = []
    if past or any(site.node.output[1:]):
        require(keys.shape == values.shape, "its cache needs keys and values of one size")
        # The values lie one projection after the keys.
        width = keys.shape[3]
        new = projected.view(
            (2, *keys.shape), lambda k, b, n, s, c: (b, s, (k + 1) * widths[0] + n * width + c)
        )
        presents = [cache := extended(site, past, new, "past")]
        keys, values = (
            cache.view(cache.shape[1:], lambda *at, k=k: (Index(k), *at)) for k in (0, 1)
        )
    past_length = past.shape[3] if past else 0
    attended = _attended(site, queries, keys, values, past_length, site.optional(3))
    return [joined_heads(attended.result), *presents]


def _unpacked(x: Tensor, name: str, heads: int, count: int) -> list[Tensor]:
    require_shape(x, name, None, None, heads, count, None)
    shape = (x.shape[0], heads, x.shape[1], x.shape[4])
    return [x.view(shape, lambda b, n, s, c, k=k: (b, s, n, Index(k), c)) for k in range(count)]


def _biased_heads(site: Site) -> list[Tensor]:
    """The queries, keys and values. Those that come as heads have their bias already."""
    heads, bias = site.attribute("num_heads"), site.optional(3)
    if site[0].rank == 5:
        given = _unpacked(site[0], "query", heads, 3)
    elif site[1].rank == 5:
        given = [site[0], *_unpacked(site[1], "key", heads, 2)]
    else:
        given = [site[0], site[1], site[2]]
    parts = [x if x.rank == 4 else split_heads(x, heads) for x in given]
    for name, x in zip(("query", "key", "value"), parts, strict=True):
        require_shape(x, name, parts[0].shape[0], heads, None, None)
    if not bias:
        return parts
    widths = [heads * x.shape[3] for x in parts]
    require_shape(bias, "bias", sum(widths))
    is_cached = site[0].rank == 3 and site[1].rank == 4
    for at, x in enumerate(given[:1] if is_cached else given):
        own = bias.part(0, sum(widths[:at]), widths[at])
        if x.rank == 3:
            parts[at] = split_heads(scale_and_shift(site.builder, x, None, own), heads)
        else:
            parts[at] = site.builder.map("add", add, x, own.reshape((heads, 1, x.shape[3])))
    return parts


def _multi_head_attention(site: Site) -> list[Tensor]:
    refuse_inputs(site, past_sequence_length=8, cache_indirection=9)
    (queries, keys, values), past = _biased_heads(site), site.optional(6)
    require(bool(past) == bool(site.optional(7)), "it has only half of a past")
    keys = extended(site, past, keys, "past_key")
    values = extended(site, site.optional(7), values, "past_value")
    past_length = past.shape[2] if past else 0
    if (mask := site.optional(4)) and mask.rank == 2:
        require_shape(mask, "key_padding_mask", keys.shape[0], keys.shape[2])
    attended = _attended(site, queries, keys, values, past_length, mask)
    return [joined_heads(attended.result), keys, values, attended.masked]


def _rotary_embedding(site: Site) -> Tensor:
    builder, x, positions, tables = site.builder, site[0], site[1], [site[2], site[3]]
    require_shape(site[2], "cos_cache", None, None)
    require_shape(site[3], "sin_cache", *site[2].shape)
    rows, columns = site[2].shape
    turned = site.attribute("rotary_embedding_dim", 0)
    if x.rank != 4:
        require(columns != 0, "its tables are empty")
        x = split_heads(x, site.attribute("num_heads", 0) or x.shape[-1] // (2 * columns))
    batch, _, length, width = x.shape
    pairs = (turned or width) // 2
    require(at_most(pairs, columns), f"its tables have {columns} angles for {pairs} pairs")
    # Of tables that are wider than that, ONNX Runtime reads the front as narrower rows.
    tables = [t.reshape((t.size,)).part(0, 0, rows * pairs).reshape((rows, pairs)) for t in tables]
    if positions.rank == 2:
        require_shape(positions, "position_ids", batch, length)
    else:
        first = positions.reshape(())
        positions = builder.compute("positions", (length,), lambda s: add(first(), s))
    return rotary_embedding(site, x, *(take(builder, table, positions, 0) for table in tables))


TRANSLATORS: dict[str, Translator] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "RotaryEmbedding": _rotary_embedding,
}

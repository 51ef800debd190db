"""The standard Attention and RotaryEmbedding at open sizes.

At fixed sizes they are inlined from ONNX's definitions, whose graphs released logs name. Those
would copy a cache at each step, and once more for each head that shares it.
"""

import math

from tenset.frontend.facts import require, require_equal
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.delegation import standard
from tenset.frontend.translate.elementwise import add, less, select, sub
from tenset.frontend.translate.gather import take
from tenset.frontend.translate.heads import (
    Scoring,
    Visible,
    attend,
    joined_heads,
    require_shape,
    rotated,
    split_heads,
)
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import BOOL, INT32, DType
from tenset.program.expression import TRUE, Constant, Expression, all_of, apply, cast
from tenset.program.index import Index
from tenset.program.size import LARGEST, at_most, is_open


def extended(site: Site, past: Tensor | None, new: Tensor, name: str) -> Tensor:
    """A cache with more positions. It grows in place where it has the room."""
    if not past:
        return new
    require_shape(past, name, *put(new.shape, new.rank - 2, None))
    return standard(site, "Concat", past, new, axis=-2)


def _as_bias(entry: Expression, dtype: DType) -> Expression:
    """Of a mask."""
    if entry.dtype == BOOL:
        return select(entry, 0, Constant(-math.inf, dtype))
    return cast(entry, dtype)


def _bias(site: Site, mask: Tensor, key_count: int, dtype: DType) -> Tensor:
    """A mask that is too short hides the keys after its end."""
    why = f"its mask of {list(mask.shape)} does not fit {key_count} keys"
    require(mask.rank > 0 and at_most(mask.shape[-1], key_count), why)
    if is_open(key_count - mask.shape[-1]) and not site.optional(6):
        require_equal(mask.shape[-1], key_count, why)  # as ONNX Runtime does
    if mask.dtype == dtype and mask.shape[-1] == key_count:
        return mask
    hidden = Constant(-math.inf, dtype)

    def element(*at: Index) -> Expression:
        return apply("if", less(at[-1], mask.shape[-1]), _as_bias(mask(*at), dtype), hidden)

    if not mask.size:
        return site.builder.constant(-math.inf, dtype)
    return site.builder.compute("mask", (*mask.shape[:-1], key_count), element)


def _visible(site: Site, length: int) -> Visible | None:
    past, counts = site.optional(4), site.optional(6)
    before, after = (site.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    after = 0 if site.attribute("is_causal", 0) else after

    def visible(b: Index, i: Index, j: Index) -> Expression:
        ahead: Expression = j - i - (past.shape[2] if past else 0)
        is_key: Expression = TRUE
        if counts:  # the queries are the last of the keys that are not padding
            count = cast(counts(b), INT32)
            ahead, is_key = sub(add(ahead, length), count), less(j, count)
        return all_of(
            is_key,
            apply("le", ahead, after) if 0 <= after < LARGEST else TRUE,
            apply("le", -before, ahead) if 0 <= before < LARGEST else TRUE,
        )

    return visible if counts or max(before, after) >= 0 else None


def _blind_queries(site: Site, visible: Visible | None, length: int, key_count: int) -> Tensor:
    """Those whose every key is hidden. It reads the mask itself, or `_bias` would be stored."""
    mask, counts = site.optional(3), site.optional(6)
    batch, heads, rows, keys = (1, 1, 1, *(mask.shape if mask else [key_count]))[-4:]
    shape = counts.shape[0] if counts else batch, heads, length if visible else rows, keys
    spread, dtype = mask and mask.broadcast(shape), site[0].dtype

    def bias(b: Index, n: Index, i: Index, j: Index) -> Expression:
        value = _as_bias(spread(b, n, i, j), dtype) if spread else Constant(0, dtype)
        return select(visible(b, i, j), value, -math.inf) if visible else value

    most = site.builder.reduce("max", site.builder.compute("bias", shape, bias), [3], "max")
    return site.builder.map("blind", lambda x: apply("eq", x, -math.inf), most)


def _attention(site: Site) -> list[Tensor]:
    queries, keys, values = site[0], site[1], site[2]
    require(queries.rank == keys.rank == values.rank in (3, 4), "its inputs need 3 axes, or 4")
    if queries.rank == 3:
        queries = split_heads(queries, site.attribute("q_num_heads"))
        keys, values = (split_heads(x, site.attribute("kv_num_heads")) for x in (keys, values))
    require(bool(site.optional(4)) == bool(site.optional(5)), "it has only half of a past")
    if counts := site.optional(6):
        require(not site.optional(4), "it has both a past and `nonpad_kv_seqlen`")
        require_shape(counts, "nonpad_kv_seqlen", queries.shape[0])
    keys = extended(site, site.optional(4), keys, "past_key")
    values = extended(site, site.optional(5), values, "past_value")
    mask, length, key_count = site.optional(3), queries.shape[2], keys.shape[2]
    visible = _visible(site, length)
    may_hide_all = mask or counts or site.attribute("left_window_size", -1) >= 0
    scoring = Scoring(
        site.attribute("scale", 0.0),
        site.attribute("softcap", 0.0),
        [_bias(site, mask, key_count, queries.dtype)] if mask else [],
        visible,
        allows_no_key=True,
        adds_hidden=True,
        is_blind=_blind_queries(site, visible, length, key_count) if may_hide_all else None,
    )
    result, *scores = attend(site.builder, queries, keys, values, scoring)
    result = joined_heads(result) if site[0].rank == 3 else result
    return [result, keys, values, scores[site.attribute("qk_matmul_output_mode", 0)]]


def rotary_embedding(site: Site, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Of the first input's heads, in that input's shape."""
    result = rotated(site.builder, heads, cos, sin, site.attribute("interleaved", 0), heads.order)
    return joined_heads(result) if site[0].rank == 3 else result


def _rotary_embedding(site: Site) -> Tensor:
    x, tables = site[0], [site[1], site[2]]
    heads = x if x.rank == 4 else split_heads(x, site.attribute("num_heads"))
    batch, _, length, width = heads.shape
    pairs = (site.attribute("rotary_embedding_dim", 0) or width) // 2
    positions = site.optional(3)
    for name, table in zip(("cos_cache", "sin_cache"), tables, strict=True):
        require_shape(table, name, *([None] if positions else [batch, length]), pairs)
    if positions:
        require_shape(positions, "position_ids", batch, length)
        tables = [take(site.builder, table, positions, 0) for table in tables]
    return rotary_embedding(site, heads, *tables)


OPEN_TRANSLATORS: dict[str, Translator] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
}

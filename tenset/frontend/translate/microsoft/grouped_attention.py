"""GroupQueryAttention, whose cache has a length of its own for each entry of the batch.

`seqlens_k` + 1 is each entry's count of keys after the step. A step that is as long as
`total_sequence_length` is a *prompt*: it starts at 0, and may be padded at its end. Any other step
ends at that count. The present is as long as the past or as the total, whichever is longer.
"""

from typing import NamedTuple

from tenset.frontend.builder import Builder
from tenset.frontend.control import Side, appended, branch
from tenset.frontend.facts import current, require, require_at_least
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.elementwise import add, clamp, less, mul, select, sub
from tenset.frontend.translate.gather import take
from tenset.frontend.translate.heads import (
    Scoring,
    attend,
    joined_heads,
    require_shape,
    rotated,
    split_heads,
)
from tenset.frontend.translate.microsoft.attention import refuse_inputs
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import INT64
from tenset.program.expression import TRUE, Constant, Expression, all_of, apply, cast
from tenset.program.index import Index
from tenset.program.size import LARGEST, at_most, below, either, equal, greatest


class _Step(NamedTuple):
    starts: Tensor  # by entry, the position of the first query
    length: int
    total: int
    is_prompt: int
    present_length: int
    only_appends: int  # whether every entry's past fills the cache that it is in


def _heads(site: Site) -> list[Tensor]:
    heads, groups = site.attribute("num_heads"), site.attribute("kv_num_heads")
    if not site.optional(1):
        packed = split_heads(site[0], heads + 2 * groups)
        bounds = ((0, heads), (heads, groups), (heads + groups, groups))
        return [packed.part(1, start, count) for start, count in bounds]
    queries = split_heads(site[0], heads)
    batch, _, length, width = queries.shape
    added = 0 if site[1].shape[1] == 0 else length  # a layer may only read another's cache
    for number, name in ((1, "key"), (2, "value")):
        require_shape(site[number], name, batch, added, groups * width)
    return [queries, split_heads(site[1], groups), split_heads(site[2], groups)]


def _step(site: Site, lasts: Tensor, length: int, added: int, past_length: int) -> _Step:
    builder = site.builder
    (total,) = builder.read(site[6].reshape(()), 0, LARGEST)
    require_at_least(total, 1, "its input `total_sequence_length` is below 1")
    require(at_most(length, total), f"its {length} queries are more than `total_sequence_length`")
    present_length, is_prompt = current(greatest(total, past_length)), current(equal(length, total))
    lowest, highest = (
        builder.read(builder.reduce(name, lasts, [0], name), -1, LARGEST)[0]
        for name in ("min", "max")
    )
    why = "its input `seqlens_k` does not fit the lengths of the queries and the cache"
    require_at_least(lowest, 0, why)
    require(below(highest, present_length), why)
    require(either(is_prompt, at_most(length, lowest + 1)), why)
    require(either(is_prompt, at_most(highest + 1, past_length + added)), why)
    starts = builder.map("starts", lambda v: mul(add(v, 1 - length), Index(1 - is_prompt)), lasts)
    is_full = either(equal(past_length, 0), at_most(total, lowest + 1))
    only_appends = current(equal(total, past_length + length) * is_full)
    return _Step(starts, length, total, is_prompt, present_length, only_appends)


def _angles(site: Site, step: _Step, batch: int) -> list[Tensor]:
    """The cosines and sines for each query."""
    require_shape(site[7], "cos_cache", None, None)
    require_shape(site[8], "sin_cache", None, site[7].shape[1])
    if given := site.optional(9):
        require_shape(given, "position_ids", batch, None)
        require(at_most(step.length, given.shape[1]), "its input `position_ids` is too short")

    def position(b: Index, s: Index) -> Expression:
        if not given:
            return cast(add(step.starts(b), s), INT64)
        counted = add(given(Index(), Index()), s)  # a prompt goes by the first alone
        return select(less(0, Index(step.is_prompt)), counted, given(b, s))

    positions = site.builder.compute("positions", (batch, step.length), position)
    return [take(site.builder, site[number], positions, 0) for number in (7, 8)]


def _rewritten(builder: Builder, past: Tensor | None, new: Tensor, step: _Step) -> Tensor:
    """Each entry's past, then what is new, and then zeros."""
    added, zero = new.shape[2], Constant(0.0, new.dtype)
    if step.is_prompt == 1 and step.present_length == added:
        return new
    new = builder.dense(new) if new.size else new

    def element(b: Index, g: Index, t: Index, c: Index) -> Expression:
        place = sub(t, add(step.starts(b), step.length - added))
        earlier: Expression = zero
        later: Expression = zero
        if past and past.size:
            earlier = apply("if", less(t, past.shape[2]), past(b, g, t, c), zero)
        if new.size:
            later = select(less(place, added), new(b, g, clamp(place, 0, added - 1), c), zero)
        return select(less(place, 0), earlier, later)

    return builder.compute("present", put(new.shape, 2, step.present_length), element)


def _presents(
    builder: Builder, pasts: list[Tensor | None], new: list[Tensor], step: _Step
) -> list[Tensor]:
    """Where the step only appends, which a run finds out, they grow in place."""

    def rewritten() -> list[Tensor]:
        return [_rewritten(builder, past, x, step) for past, x in zip(pasts, new, strict=True)]

    def grown(past: Tensor, x: Tensor) -> Tensor:
        """In the same terms as on the other side."""
        result = appended(builder, past, x)
        assert result.room
        shape = put(x.shape, 2, step.present_length)
        return Tensor.with_room(result.window.buffer, shape, result.dtype, result.room)

    roomy = [past for past in pasts if past and past.room and past.room.axis == 2]
    if len(roomy) < len(new) or not new[0].size or not step.only_appends:
        return rewritten()
    if step.only_appends == 1:
        return [*map(grown, roomy, new)]
    first_symbol, sides = len(builder.symbols), []
    for make in (lambda: [*map(grown, roomy, new)], rewritten):
        with builder.inside(scope := builder.new_scope()):
            sides.append(Side(scope, make()))
    return branch(builder, step.only_appends, sides, first_symbol)


def _scoring(site: Site, step: _Step, lasts: Tensor, queries: Tensor) -> Scoring:
    window, is_causal = site.attribute("local_window_size", -1), site.attribute("causal", 1)

    def visible(b: Index, i: Index, j: Index) -> Expression:
        last = apply("min", add(step.starts(b), i), lasts(b)) if is_causal else lasts(b)
        return all_of(apply("le", j, last), less(sub(last, window), j) if window >= 0 else TRUE)

    biases = []
    if bias := site.optional(10):
        require_shape(bias, "attention_bias", None, None, step.length, None)
        require(at_most(step.total, bias.shape[3]), "its input `attention_bias` is too short")
        biases = [_padded(site.builder, bias, step.present_length)]
    if sinks := site.optional(11):
        require_shape(sinks, "head_sink", queries.shape[1])
    elif site.attribute("smooth_softmax", 0) == 1:
        sinks = site.builder.constant([0], queries.dtype)
    scale, softcap = site.attribute("scale", 0.0), site.attribute("softcap", 0.0)
    return Scoring(scale, softcap, biases, visible, sinks=sinks, allows_no_key=not window)


def _padded(builder: Builder, x: Tensor, length: int) -> Tensor:
    def element(*at: Index) -> Expression:
        return apply("if", less(at[3], x.shape[3]), x(*at), 0)

    return (
        x if x.shape[3] == length else builder.compute("padded", put(x.shape, 3, length), element)
    )


def _group_query_attention(site: Site) -> list[Tensor]:
    refuse_inputs(site, k_scale=12, v_scale=13, q_norm_weight=14, query_seqlens=16)
    if site.attribute("sliding_window_cache", 0):
        raise NotImplementedError("its attribute `sliding_window_cache` is not supported")
    builder, pasts = site.builder, [site.optional(3), site.optional(4)]
    queries, keys, values = _heads(site)
    batch, groups, added, width = keys.shape
    require_at_least(queries.shape[2], 1, "it has no queries")
    if any(pasts):
        require_shape(site[3], "past_key", batch, groups, None, width)
        require_shape(site[4], "past_value", *site[3].shape)
    lasts = site[5].reshape((batch,))
    step = _step(site, lasts, queries.shape[2], added, site[3].shape[2] if any(pasts) else 0)
    if site.attribute("do_rotary", 0):
        cos, sin = _angles(site, step, batch)
        is_interleaved = site.attribute("rotary_interleaved", 0)
        queries, keys = (
            rotated(builder, x, cos, sin, is_interleaved) if x.size else x for x in (queries, keys)
        )
    scoring = _scoring(site, step, lasts, queries)
    keys, values = _presents(builder, pasts, [keys, values], step)
    attended = attend(builder, queries, keys, values, scoring)
    results = [joined_heads(attended.result), keys, values]
    if mode := site.attribute("qk_output", 0):
        scores = attended.masked if mode == 1 else attended.weights
        shown = builder.map("shown", lambda x: select(less(x, -x.dtype.largest), 0, x), scores)
        results.append(shown.part(3, 0, step.total))
    return results


TRANSLATORS: dict[str, Translator] = {"GroupQueryAttention": _group_query_attention}

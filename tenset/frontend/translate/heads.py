"""What all attention operators share. Heads are [batch, head, position, channel]."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tenset.frontend.builder import Builder
from tenset.frontend.facts import require, require_equal
from tenset.frontend.tensor import Shape, Tensor, of_size, put
from tenset.frontend.translate.elementwise import add, div, exp, less, maximum, mul, select, sub
from tenset.frontend.translate.matmul import matmul
from tenset.frontend.translate.movement import concatenate
from tenset.program.expression import Constant, Expression, Operand, apply
from tenset.program.index import Index
from tenset.program.size import at_most, equal, is_open

Visible = Callable[[Index, Index, Index], Expression]  # of a batch entry, a query and a key


def require_shape(x: Tensor, name: str, *shape: int | None) -> None:
    """None stands for any size."""
    wanted = ", ".join("any" if size is None else str(size) for size in shape)
    why = f"its input `{name}` is {list(x.shape)}, not [{wanted}]"
    require(x.rank == len(shape), why)
    for own, size in zip(x.shape, shape, strict=True):
        if size is not None:
            require_equal(own, size, why)


def split_heads(x: Tensor, count: int) -> Tensor:
    """From [batch, position, all the heads' channels]."""
    why = f"shape {list(x.shape)} does not split into {count} heads"
    require(x.rank == 3 and count > 0 and equal(x.shape[2] % count, 0), why)
    batch, length, width = x.shape[0], x.shape[1], x.shape[2] // count
    return x.view((batch, count, length, width), lambda b, n, s, c: (b, s, n * width + c))


def joined_heads(x: Tensor) -> Tensor:
    batch, count, length, width = x.shape
    return x.transpose((0, 2, 1, 3)).reshape((batch, length, count * width))


def rotated(
    builder: Builder,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    is_interleaved: bool,
    order: Sequence[int] = range(4),
) -> Tensor:
    """Turns the first pairs of each head's channels by angles of [batch, position, pair]. A pair is
    two neighbours if they are interleaved, and else one from each half of those channels."""
    (batch, _, length, width), pairs = x.shape, cos.shape[-1]
    require(at_most(2 * pairs, width), f"it turns {2 * pairs} of a head's {width} channels")
    cos, sin = (each.broadcast((batch, length, pairs)) for each in (cos, sin))

    def element(b: Index, n: Index, s: Index, outer: Index, inner: Index) -> Expression:
        pair, side = (outer, inner) if is_interleaved else (inner, outer)
        own, other = (
            x(b, n, s, pair * 2 + each if is_interleaved else each * pairs + pair)
            for each in (side, 1 - side)
        )
        sine = sin(b, s, pair)
        return add(mul(own, cos(b, s, pair)), mul(other, select(less(side, 1), sine * -1, sine)))

    shape = (*x.shape[:3], *((pairs, 2) if is_interleaved else (2, pairs)))
    turned = builder.compute("rotated", shape, element, [*(a for a in order if a < 3), 3, 4])
    parts = [turned.reshape(put(x.shape, 3, 2 * pairs)), x.part(3, 2 * pairs, width - 2 * pairs)]
    return concatenate(builder, parts, 3)


class Scoring(NamedTuple):
    """How the product of a query and a key becomes a weight, in this order."""

    scale: float = 0.0  # 0 is one over the root of the number of channels
    softcap: float = 0.0
    biases: Sequence[Tensor] = ()  # each broadcasts to [batch, head, query, key]
    visible: Visible | None = None
    hidden_score: float = -math.inf  # of a key that is not visible
    sinks: Tensor | None = None  # by head, the score of one more key, whose value is 0
    allows_no_key: bool = False  # a query whose scores are all minus infinity gives 0, not NaN
    adds_hidden: bool = False  # `hidden_score`, so that a NaN comes through
    is_blind: Tensor | None = None  # by query, broadcast: its weights are 0, whatever its scores


class Attended(NamedTuple):
    """All but the result are [batch, head, query, key], and cost nothing unless they are used."""

    result: Tensor
    scaled: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor


def attend(
    builder: Builder, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
) -> Attended:
    """Queries that share a head of keys get an axis of their own, along which that is broadcast:
    all stages are [batch, group, member, query, key or channel]."""
    batch, heads, length, width = queries.shape
    require_shape(keys, "key", batch, None, None, width)
    require_shape(values, "value", *keys.shape[:3], None)
    groups, key_count = keys.shape[1:3]
    why = f"{heads} heads of queries cannot share {groups} of keys"
    require(groups != 0 and equal(heads % groups, 0), why)
    members, flat = heads // groups, (batch, heads, length, key_count)

    def grouped(x: Tensor, shape: Shape) -> Tensor:
        return x.broadcast(shape).view(
            put(shape, 1, groups, members), lambda b, g, m, i, j: (b, g * members + m, i, j)
        )

    def shared(x: Tensor) -> Tensor:
        return x.view(put(x.shape, 1, groups, 1), lambda b, g, _, i, j: (b, g, i, j))

    biases = [grouped(bias, flat) for bias in scoring.biases]
    sinks = scoring.sinks and grouped(scoring.sinks.along(1, 4), put(flat, 3, 1))
    scores = matmul(builder, grouped(queries, queries.shape), shared(keys.transpose((0, 1, 3, 2))))
    scale: Operand = scoring.scale or (
        div(1, apply("sqrt", of_size(width, scores.dtype)))
        if is_open(width)
        else max(width, 1) ** -0.5
    )
    scaled = capped = builder.map("scaled", lambda x: mul(x, scale), scores)
    if (cap := scoring.softcap) > 0:
        capped = builder.map("capped", lambda x: mul(apply("tanh", div(x, cap)), cap), scaled)
    masked = _masked(builder, capped, biases, scoring)
    weights = _softmax(builder, masked, sinks, scoring.allows_no_key)
    if scoring.is_blind:
        is_blind = grouped(scoring.is_blind, put(flat, 3, 1))
        weights = builder.map("seen", lambda blind, x: select(blind, 0, x), is_blind, weights)
    # Stored by position, so that joining the heads is free.
    result = matmul(builder, weights, shared(values), (0, 3, 1, 2, 4))
    return Attended(
        *(
            x.reshape((batch, heads, length, x.shape[-1]))
            for x in (result, scaled, capped, masked, weights)
        )
    )


def _masked(builder: Builder, scores: Tensor, biases: Sequence[Tensor], scoring: Scoring) -> Tensor:
    def element(*at: Index) -> Expression:
        score = scores(*at)
        for bias in biases:
            score = add(score, bias(*at))
        if not scoring.visible:
            return score
        is_visible = scoring.visible(at[0], *at[3:])
        if scoring.adds_hidden:
            return add(score, select(is_visible, Constant(0, score.dtype), scoring.hidden_score))
        return select(is_visible, score, scoring.hidden_score)

    return builder.compute("masked", scores.shape, element) if biases or scoring.visible else scores


def _softmax(builder: Builder, scores: Tensor, sinks: Tensor | None, allows_no_key: bool) -> Tensor:
    peak = builder.reduce("max", scores, [4], "max")
    if sinks:
        peak = builder.map("peak", maximum, peak, sinks)
    elif allows_no_key:
        peak = builder.map("peak", lambda m: maximum(m, -m.dtype.largest), peak)
    powers = builder.map("exp", lambda x, m: exp(sub(x, m)), scores, peak)
    total = builder.reduce("sum", powers, [4])
    if sinks:
        total = builder.map("total", lambda t, s, m: add(t, exp(sub(s, m))), total, sinks, peak)
    elif allows_no_key:  # any other total has the peak's 1 in it
        total = builder.map("total", lambda t: maximum(t, 1), total)
    return builder.map("softmax", mul, powers, builder.map("reciprocal", lambda t: 1 / t, total))

"""Read a graph as attention, for each query:

    product[key] = sum over depth of query * key      score = f(product, masks)
    peak = max over keys of score                     power = exp(score - shift(peak))
    total = sum over keys of power                    weight = g(power, total, peak)
    result[channel] = sum over keys of weight * value

If g is proportional to the power, then the result can be summed before the peak is known, and be
scaled afterwards. So no more than a block of scores need exist at a time.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from tenset.program.dtype import FLOAT32
from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    loads,
    rewrite,
    unchecked,
    variables,
    walk,
)
from tenset.program.graph import ComputeGraph, Stage, inline
from tenset.program.index import Index, Variable
from tenset.program.operators.contraction import epilogue_of
from tenset.program.size import is_open

# What stands for each in the expressions of an `Attention`.
PRODUCT, PEAK, POWER, TOTAL, RESULT = (
    Load(f"the {name}", ()) for name in ("product", "peak", "power", "total", "result")
)
_MOST_CHANNELS = 1024  # of a head: a block of keys and values must fit on the stack


class Attention(NamedTuple):
    """Its expressions load only the graph's inputs, and the stand-ins above."""

    axes: tuple[Variable, ...]  # of the result. The last is the channel
    row_axes: tuple[Variable, ...]  # those along which the keys and values stay the same
    key_axis: Variable
    depth_axis: Variable
    query: Expression
    key: Expression
    value: Expression
    score: Expression  # of PRODUCT
    shift: Expression  # of PEAK
    weight: Expression  # of POWER, TOTAL and PEAK
    output: Expression  # of RESULT

    @property
    def batch_axes(self) -> list[Variable]:
        return [axis for axis in self.axes[:-1] if axis not in self.row_axes]


@lru_cache(maxsize=256)
def _cached(graph: ComputeGraph, names: tuple[str, ...]) -> Attention | None:
    match [stage for stage in graph.stages if stage.reduce_axes]:
        case [first, peak, total, last] as stages if (
            [(x.reducer, len(x.reduce_axes), x.dtype) for x in stages]
            == [(reducer, 1, FLOAT32) for reducer in ("sum", "max", "sum", "sum")]
            and peak.reduce_axes[0].extent == total.reduce_axes[0].extent
            and peak.reduce_axes[0].extent == last.reduce_axes[0].extent
            and last.axes
            and len(graph.inputs) + 1 == len(graph.arguments)
            and epilogue_of(graph, last) is not None
            and graph.output.shape == last.shape
            and all(_is_plain(graph, load) for stage in graph.stages for load in stage.loads)
        ):
            return _read(graph, first, peak, total, last)
    return None


def attention_of(graph: ComputeGraph) -> Attention | None:
    return _cached(graph, tuple(graph.by_name))


def _is_plain(graph: ComputeGraph, load: Load) -> bool:
    is_exact = all(isinstance(index, Index) for index in load.indices)
    return is_exact or not graph.by_name[load.tensor].body


def _read(
    graph: ComputeGraph, first: Stage, peak: Stage, total: Stage, last: Stage
) -> Attention | None:
    maps = {x.name: x for x in graph.stages if x.body and not x.reduce_axes}
    (key_axis,), channel = last.reduce_axes, last.axes[-1]
    depth_axis = Variable("the depth", first.reduce_axes[0].extent)

    def term(stage: Stage, reader: Expression, along: Variable) -> tuple[Load, Expression] | None:
        """The reader's one load of a reduction, and a term of that."""
        own = [load for load in loads(reader) if load.tensor == stage.name]
        if len(own) != 1 or not stage.body:
            return None
        at = [*(index for index in own[0].indices if isinstance(index, Index)), Index.of(along)]
        values = dict(zip(stage.axes + stage.reduce_axes, at, strict=True))
        return own[0], inline(rewrite(stage.body, values), maps)

    assert last.body
    match inline(last.body, maps):
        case Operation("mul", (weight, value)) if totals := term(total, weight, key_axis):
            pass
        case _:
            return None
    match totals[1]:
        case Operation("exp", (Operation("sub", (score, shift)),)):
            peaks, products = term(peak, shift, key_axis), term(first, score, depth_axis)
        case _:
            return None
    if not (peaks and products and peaks[1] == score and isinstance(products[1], Operation)):
        return None
    if products[1].name != "mul":
        return None
    query, key = sorted(products[1].operands, key=lambda each: key_axis in variables(each))
    output = inline(graph.output(*map(Index.of, last.axes)), maps)
    shared = variables(key) | variables(value)
    rows = (axis for axis in last.axes[:-1] if axis not in shared)
    found = Attention(
        last.axes,
        tuple(sorted(rows, key=lambda axis: not is_open(axis.extent))),
        key_axis,
        depth_axis,
        query,
        key,
        value,
        replaced(score, {products[0]: PRODUCT}),
        replaced(shift, {peaks[0]: PEAK}),
        replaced(weight, {totals[1]: POWER, totals[0]: TOTAL, peaks[0]: PEAK}),
        replaced(output, {last(*map(Index.of, last.axes)): RESULT}),
    )
    parts = found[4:]
    fits = (
        not any(x.tensor in graph.by_name and graph.by_name[x.tensor].body for x in _loads(parts))
        and not any(key_axis in variables(x) for x in (query, found.shift, found.weight))
        and channel not in variables(weight) | variables(totals[1]) | variables(products[1])
        and _is_proportional(found.weight)
        and not is_open(channel.extent, depth_axis.extent)
        and max(channel.extent, depth_axis.extent) <= _MOST_CHANNELS
    )
    return found if fits else None


def _loads(expressions: tuple[Expression, ...]) -> list[Load]:
    return [load for each in expressions for load in loads(each)]


def replaced(expression: Expression, new: Mapping[Expression, Expression]) -> Expression:
    """Whole subexpressions, the largest first."""
    if expression in new:
        return new[expression]
    if not isinstance(expression, Operation):
        return expression
    operands = tuple(replaced(each, new) for each in expression.operands)
    return Operation(expression.name, operands, expression.dtype)


def _has(expression: Expression, part: Expression) -> bool:
    return part in walk(expression)


def _is_proportional(weight: Expression) -> bool:
    """To the power. A weight is a NaN only where its row's total is one, or is 0, so a test for
    that goes by rows too."""
    match weight:
        case Operation("mul" | "div", (a, b)) if not _has(b, POWER):
            return _is_proportional(a)
        case Operation("mul", (a, b)) if not _has(a, POWER):
            return _is_proportional(b)
        case Operation("select", (test, Constant(0), other) | (test, other, Constant(0))):
            is_number = unchecked("eq", other, other)
            is_of_nan = test in (is_number, unchecked("not", is_number)) and _has(other, TOTAL)
            return (is_of_nan or not _has(test, POWER)) and _is_proportional(other)
    return weight == POWER


def is_rising(score: Expression) -> bool:
    """Whether it never falls as the product grows."""
    if not isinstance(score, Operation) or not _has(score, PRODUCT):
        return True
    match score.name, score.operands:
        case ("mul" | "div", (_, Constant(factor))) | ("mul", (Constant(factor), _)):
            is_kept = 0 < factor < math.inf
        case ("select" | "if", (other, *_)) | ("sub", (_, other)):
            is_kept = not _has(other, PRODUCT)
        case name, _:
            is_kept = name in ("add", "min", "max", "tanh")
    return is_kept and all(map(is_rising, score.operands))

"""Graphs as the integer arrays that the compiled featurizer reads.

Steps that change the graph (inlines, caches, rfactors) come in a few combinations for each task, so
the plain interpreter applies them once. The rest is replayed for each program in `loops.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from tenset.learning.features.encode import ADDING_STEPS
from tenset.learning.features.estimate.formulas import Count, Formula, formula_of
from tenset.program.dots import DOTS, GROUP
from tenset.program.dtype import BOOL, FLOAT32, FLOAT64, INT32, INT64
from tenset.program.expression import Expression, Load, Operation, walk
from tenset.program.graph import ComputeGraph, Stage, count_flops, uses
from tenset.program.index import Index, Variable
from tenset.program.nest import inlined_bodies
from tenset.program.operations import MATH
from tenset.program.operators.attention import attention_of
from tenset.program.operators.contraction import contraction_of
from tenset.program.replay import replay
from tenset.program.steps import Scope

GLOBAL, SHARED, LOCAL = range(3)
_SCOPES = {None: GLOBAL, Scope.SHARED: SHARED, Scope.LOCAL: LOCAL}
NO_LIMIT = 1 << 40
# Released models learnt each element of these types as four bytes, in a graph of float32 precision.
_FOUR_BYTES = (FLOAT32, FLOAT64, INT32, INT64, BOOL)


def record_of(integers: str, floats: str = "") -> np.dtype:
    return np.dtype(
        [(name, np.int64) for name in integers.split()]
        + [(name, np.float64) for name in floats.split()]
    )


STAGE = record_of(
    "computed is_input is_weight is_argument scope restarts spatial axes first_axis first_access "
    "accesses first_part parts",
    "size itemsize flops math_calls conditions divisions spare_registers second_registers "
    "chain fused narrowness",
)
ACCESS = record_of("tensor first_dimension dimensions", "count")  # a stage's first is its store
DIMENSION = record_of("size spread first_term terms")
TERM = record_of("axis factor divisor modulus")  # factor * (axis // divisor % modulus)
PART = record_of("axes", " ".join(Count._fields))  # of a formula
ATTENTION = record_of("", "heads queries keys depth channels score_operations")


class Tables(NamedTuple):
    stages: np.ndarray
    extents: np.ndarray
    accesses: np.ndarray
    dimensions: np.ndarray
    terms: np.ndarray
    order: np.ndarray  # rows of the graph's own stages, then of those that steps add, in turn
    initial_stages: int
    parts: np.ndarray
    attention: np.ndarray  # one row, of zeros unless the graph is one


class _ByDigest(NamedTuple):
    """Lets the cache hash a graph in constant time."""

    graph: ComputeGraph

    def __hash__(self) -> int:
        return hash(self.graph.digest)


def tables_of(graph: ComputeGraph, structure: tuple) -> Tables:
    return _tables(_ByDigest(graph), structure)


@lru_cache(maxsize=2048)
def _tables(key: _ByDigest, structure: tuple) -> Tables:
    graph = key.graph
    plans = replay(graph, structure)
    bodies = inlined_bodies(graph, plans)
    row_of = {plan.stage.name: row for row, plan in enumerate(plans)}
    is_sized = graph.precision != FLOAT32 or any(s.dtype not in _FOUR_BYTES for s in graph.stages)
    stages: list[tuple] = []
    extents: list[int] = []
    accesses: list[tuple] = []
    dimensions: list[tuple] = []
    terms: list[tuple] = []
    parts: list[tuple] = []
    arrivals, restarts = _arrivals(len(graph.stages), structure)
    for plan, arrival in zip(plans, arrivals, strict=True):
        stage, body = plan.stage, bodies.get(plan.stage.name)
        axes = stage.axes + stage.reduce_axes
        first_access, first_term = len(accesses), len(terms)
        store = [[(stage(*map(Index.of, stage.axes)), 1.0)]]
        product = contraction_of(replace(stage, body=body))
        groups = _similar_loads(body) if body else []
        if product and product.is_quantized:  # its scales come after its operands
            groups.sort(key=partial(_place_among, (product.first.tensor, product.second.tensor)))
        for group in store + groups if body else ():
            tensor = plans[row_of[group[0][0].tensor]].stage
            count = sum(share for _, share in group)
            accesses.append((row_of[tensor.name], len(dimensions), len(tensor.axes), count))
            for position, size in enumerate(tensor.shape):
                indices = [load.indices[position] for load, _ in group]
                offsets = [i.constant for i in indices if isinstance(i, Index)] or [0, size - 1]
                found = [(axes.index(axis), *rest) for axis, *rest in _terms(indices[0])]
                dimensions.append((size, max(offsets) - min(offsets), len(terms), len(found)))
                terms += found
        names = [node.name for node in walk(body) if isinstance(node, Operation)] if body else []
        formula = formula_of(stage, body) if body else Formula({}, 0, 0)
        stages.append(
            (
                body is not None,
                stage.body is None,
                stage.is_weight,
                stage.name in graph.arguments,
                _SCOPES[plan.scope],
                restarts.count(arrival),
                len(stage.axes),
                len(axes),
                len(extents),
                first_access,
                len(accesses) - first_access,
                len(parts),
                len(formula.parts),
                stage.size,
                stage.dtype.itemsize if is_sized else FLOAT32.itemsize,
                _flops(graph, stage, body) if body else 0,
                sum(name in MATH or name == "pow" for name in names),
                sum(name in ("if", "select") for name in names),
                sum(term[2] > 1 or term[3] < NO_LIMIT for term in terms[first_term:]),
                *(product.registers if product else (0, 1)),
                formula.chain,
                formula.fused,
                _narrowness(stage, body),
            )
        )
        parts += [(axes, *count) for axes, count in formula.parts.items()]
        extents += [axis.extent for axis in axes]
    return Tables(
        np.array(stages, STAGE),
        np.array(extents, np.int64),
        np.array(accesses, ACCESS),
        np.array(dimensions, DIMENSION),
        np.array(terms, TERM),
        np.argsort(arrivals).astype(np.int64),
        len(graph.stages),
        np.array(parts, PART),
        np.array([_attention_shape(graph)], ATTENTION),
    )


def _narrowness(stage: Stage, body: Expression | None) -> float:
    """Its lanes over those of floats. Bytes that come from floats go at the floats' pace."""
    is_short = stage.dtype.is_integer and stage.dtype.bits < 32
    if not (body and is_short) or any(node.dtype.is_float for node in walk(body)):
        return 1
    return 32 / stage.dtype.bits


def _attention_shape(graph: ComputeGraph) -> tuple[float, ...]:
    if not (found := attention_of(graph)):
        return np.zeros((), ATTENTION).item()
    heads, queries = (
        math.prod(x.extent for x in own) for own in (found.batch_axes, found.row_axes)
    )
    extents = found.key_axis.extent, found.depth_axis.extent, found.axes[-1].extent
    return heads, queries, *extents, count_flops(found.score)


def _place_among(operands: tuple[str, str], group: list[tuple[Load, float]]) -> int:
    return (*operands, group[0][0].tensor).index(group[0][0].tensor)


def _flops(graph: ComputeGraph, stage: Stage, body: Expression) -> float:
    """Of one iteration. A dot product counts by its instructions, each as a multiply-add does. So
    a model of floats can judge products of bytes, and tell their forms apart."""
    nodes = (node for node in walk(body) if isinstance(node, Operation))
    excess = sum(2 * (GROUP - DOTS[node.name].instructions) for node in nodes if node.name in DOTS)
    return count_flops(body, graph.precision) + bool(stage.reduce_axes) - excess


@lru_cache(maxsize=2048)
def task_flops(graph: ComputeGraph) -> float:
    """As `_flops` counts them."""
    stages = [(stage, stage.body) for stage in graph.stages if stage.body]
    if not any(uses(body, *DOTS) for stage, body in stages if stage.reduce_axes):
        return graph.flops
    return sum(stage.iterations * _flops(graph, stage, body) for stage, body in stages)


def _arrivals(initial: int, structure: tuple) -> tuple[list[int], list[int]]:
    """When each stage arrived; and the same for each stage that a CHW or RF gave new loops."""
    arrivals, restarts = list(range(initial)), []
    for step in structure:
        if step[0] in ADDING_STEPS:
            if step[0] != "CHR":
                restarts.append(arrivals[step[1]])
            arrivals.insert(step[1] + (step[0] == "CHR"), len(arrivals))
    return arrivals, restarts


def _similar_loads(body: Expression) -> list[list[tuple[Load, float]]]:
    """Loads that differ only by constants, each with the share of iterations that make it."""
    groups: dict[tuple, dict[Load, float]] = {}

    def visit(expression: Expression, share: float) -> None:
        if isinstance(expression, Load):
            key = tuple(i.terms if isinstance(i, Index) else i for i in expression.indices)
            group = groups.setdefault((expression.tensor, key), {})
            group[expression] = min(group.get(expression, 0) + share, 1)
        elif isinstance(expression, Operation):
            choices = len(expression.operands) - 1 if expression.name == "pick" else 1
            for operand in expression.operands:
                visit(operand, share / choices)

    visit(body, 1)
    return [list(group.items()) for group in groups.values()]


def _terms(index: Expression) -> Iterator[tuple[Variable, int, int, int]]:
    """Exact for a division or remainder of one axis; of a sum, as if it were of each part."""
    for atom, outer in index.terms if isinstance(index, Index) else ():
        if isinstance(atom, Variable):
            yield atom, abs(outer), 1, NO_LIMIT
            continue
        for axis, factor, divisor, modulus in _terms(atom.operand):
            ratio = max(atom.constant // factor, 1)
            if atom.kind == "//":
                factor, divisor = max(factor // atom.constant, 1), divisor * ratio
                modulus = modulus if modulus == NO_LIMIT else -(-modulus // ratio)
            elif atom.kind == "%":
                modulus = min(modulus, ratio)
            yield axis, factor * abs(outer), divisor, modulus

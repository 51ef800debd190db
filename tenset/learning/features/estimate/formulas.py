"""The instructions of a stage's formula, by the axes along which they change.

A compiler does a thing once for all iterations that agree on it. So in `a[i, k] * unpack(w[k, j])`
the unpacking counts for each k and j, and only the multiply-add for each i as well.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tenset.program.dots import DOTS
from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    dots_added,
    loads,
    variables,
)
from tenset.program.graph import Stage
from tenset.program.index import Index, Nonlinear, Variable
from tenset.program.operations import MATH


class Count(NamedTuple):
    multiplies: float = 0  # on the pipes that multiply
    others: float = 0  # on any vector pipe
    divisions: float = 0  # and square roots, which one slow unit does
    calls: float = 0  # of the C library, one for each lane
    scalars: float = 0  # on addresses and their bounds


_ONE, _FREE = Count(others=1), Count()
# Those of backend/vector_math.py and backend/dots.py.
_COUNTS = {
    **dict.fromkeys((*MATH, "pow"), Count(calls=1)),
    **dict.fromkeys(("abs", "floor", "ceil", "round"), _ONE),
    **dict.fromkeys(("div", "sqrt"), Count(divisions=1)),
    **dict.fromkeys(("floordiv", "floormod", "mod"), Count(calls=0.25)),
    **dict.fromkeys(("erf", "tanh"), Count(12, 4, 1)),
    **dict.fromkeys(("bitcast", "pick", "if"), _FREE),
    "mul": Count(1),
    "exp": Count(11, 8),
    "expm1": Count(11, 9),
    "sigmoid": Count(12, 12, 1),
    "normal_cdf": Count(25, 16, 1),
    "dot_us": Count(1),
    "dot_ss": Count(1),
    "dot_uu": Count(1),
    "dot_short": Count(2, 1),
    "dot_folded": Count(2, 2),
    "dot_nibbles": Count(1, 1),
}
_INDEX_DIVISION = Count(scalars=3)  # by a constant: a multiplication, a shift and a subtraction
_ROW_POINTER = Count(scalars=2)  # to the data, or to the padding
_BRANCH = Count(scalars=12)  # for padding along a row, with the issue slots that a jump wastes
_BRANCHED_LOAD = Count(scalars=4)  # a zero, a scalar load, and a wait on the stack for its turn
_FOLDING = Count(others=3)  # for each vector of weights

Axes = frozenset[Variable]


class Formula(NamedTuple):
    parts: dict[int, Count]  # by a mask with a bit for each axis
    chain: float  # what a term adds to the wait for a sum, in latencies of a multiply-add
    fused: float  # multiply-adds, each of which is two instructions on a CPU without them


def formula_of(stage: Stage, body: Expression) -> Formula:
    nodes: dict[object, tuple[Axes, Count, float]] = {}  # each with the share of iterations

    def note(node: object, axes: Axes, count: Count, share: float) -> None:
        nodes[node] = axes, count, max(share, nodes[node][2] if node in nodes else 0)

    def visit(node: Expression, share: float, picking: Axes) -> tuple[Axes, bool]:
        """Its axes, and whether it depends on data."""
        if isinstance(node, Constant):
            return frozenset(), False
        if isinstance(node, Index):
            for atom, _ in node.terms:
                if isinstance(atom, Nonlinear):
                    note(atom, visit(atom.operand, share, picking)[0], _INDEX_DIVISION, share)
            return node.variables, False
        children = node.indices if isinstance(node, Load) else node.operands
        if isinstance(node, Operation) and node.name == "pick":
            picking |= visit(children[0], share, picking)[0]
            share /= len(children) - 1
        found = [visit(each, share, picking) for each in children]
        axes = picking.union(*(each for each, _ in found))
        has_data = isinstance(node, Load) or any(each for _, each in found)
        if isinstance(node, Operation):
            if node.name == "if" and not found[0][1]:
                ends = (x for load in loads(node) for x in load.indices[-1:])
                is_in_row = any(found[0][0] & variables(each) for each in ends)
                note(node, found[0][0], _BRANCH if is_in_row else _ROW_POINTER, share)
                if is_in_row and node is not body:
                    note((node, "load"), axes, _BRANCHED_LOAD, share)
            elif node.name != "pick":
                count = _count(node, bool(picking)) if has_data else Count(scalars=1)
                note(node, axes, count, share)
            if node.name == "dot_folded":
                note((node, "signs"), found[1][0], _FOLDING, share)
        return axes, has_data

    visit(body, 1, frozenset())
    every, term = stage.axes + stage.reduce_axes, _term(body)
    is_fused = stage.reducer == "sum" and _is_product(term) and stage.dtype.is_float
    has_dots = stage.reducer == "sum" and bool(dots_added(term)[1] or _is_dot(term))
    if is_fused and term in nodes:
        del nodes[term]
    if stage.reduce_axes and not has_dots:
        is_extreme = stage.reducer in ("min", "max") and stage.dtype.is_float
        note(stage, frozenset(every), Count(1) if is_fused else Count(others=1 + 2 * is_extreme), 1)
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(Count._fields)))
    for axes, count, share in nodes.values():
        sums[sum(1 << at for at, x in enumerate(every[:62]) if x in axes)] += np.multiply(
            count, share
        )
    # Only the last addition of an integer term waits for the sum, unless one instruction does all.
    is_one = isinstance(term, Operation) and _is_dot(term) and DOTS[term.name].instructions == 1
    chain = 0.25 if stage.dtype.is_integer and not is_one else 1.0
    return Formula({mask: Count(*each) for mask, each in sums.items()}, chain, float(is_fused))


def _term(body: Expression) -> Expression:
    return body.operands[1] if isinstance(body, Operation) and body.name == "if" else body


def _is_product(node: Expression) -> bool:
    return isinstance(node, Operation) and node.name == "mul"


def _is_dot(node: Expression) -> bool:
    return isinstance(node, Operation) and node.name in DOTS


def _count(node: Operation, may_fuse: bool) -> Count:
    if node.name in ("add", "sub") and (
        any(map(_is_dot, node.operands)) or (may_fuse and any(map(_is_product, node.operands)))
    ):
        return _FREE
    if node.name in ("min", "max") and node.dtype.is_float:  # two variables need a test for NaNs
        return _ONE if any(isinstance(x, Constant) for x in node.operands) else Count(others=3)
    if node.name == "mul" and node.dtype.is_integer:
        return Count(2)
    return _COUNTS.get(node.name, _ONE)

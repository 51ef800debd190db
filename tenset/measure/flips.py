"""How far flips can move a result. A *flip* is a rounding next to a tie that falls the other way.

The computation is repeated with every number shifted a little before it is rounded. A difference is
put down to flips if it is no more than a few times theirs, at its largest and on average. The
average tells them from a wrong scale, which moves all elements.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tenset.frontend.exact.arithmetic import Shift
from tenset.program.expression import Expression, Operation, apply
from tenset.program.graph import ComputeGraph

MARGIN = 3
SHIFT_STEPS = 2e-3  # about what sums in another order do to a float32 that is 255 steps large
_RUNS = 16


def shifts() -> Iterator[Shift]:
    """Each near-tie flips in one of the first two. The others spread in other ways."""
    yield lambda _: SHIFT_STEPS
    yield lambda _: -SHIFT_STEPS
    generator = np.random.default_rng(0)
    for _ in range(_RUNS - 2):
        yield lambda shape: (generator.random(shape, np.float32) * 2 - 1) * SHIFT_STEPS


def shifted(graph: ComputeGraph, steps: float) -> ComputeGraph:
    """The same for a kernel."""

    def moved(node: Expression) -> Expression:
        if not isinstance(node, Operation):
            return node
        operands = tuple(map(moved, node.operands))
        if node.name == "nearest":
            operands = (apply("add", operands[0], steps),)
        return replace(node, operands=operands)

    stages = (replace(each, body=moved(each.body)) if each.body else each for each in graph.stages)
    return replace(graph, stages=tuple(stages))


def are_flips(
    actual: Sequence[np.ndarray], plain: Sequence[np.ndarray], runs: Iterable[Sequence[np.ndarray]]
) -> bool:
    """Whether the shifted `runs` explain how each array differs from the `plain` run's. It takes no
    more of them than it needs."""
    gaps = np.array([*map(_gap, actual, plain)])
    reach = np.zeros_like(gaps)
    for run in runs:
        reach = np.maximum(reach, [*map(_gap, run, plain)])
        if (gaps <= MARGIN * reach).all():
            return True
    return False


def noise_of(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The root mean square of the differences over that of the values, in the worst array."""
    sizes = (_gap(np.where(np.isfinite(x), x, 0), np.zeros(x.shape))[1] for x in expected)
    return max(
        _gap(a, b)[1] / (size or 1) for a, b, size in zip(actual, expected, sizes, strict=True)
    )


def _gap(actual: np.ndarray, plain: np.ndarray) -> tuple[float, float]:
    """The largest difference, and the root of the mean square."""
    if actual.shape != plain.shape:
        return math.inf, math.inf
    ours, theirs = (np.ravel(each).astype(float) for each in (actual, plain))
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    gaps = np.nan_to_num(abs(ours[differs] - theirs[differs]), nan=math.inf, posinf=math.inf)
    return float(gaps.max(initial=0)), float(np.linalg.norm(gaps)) / math.sqrt(ours.size or 1)

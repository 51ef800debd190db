"""Algorithms that no loop nest can express in the right time: running totals, and sorting.

Each runs along the middle axis of one tensor of [outer, length, inner], and is a graph's only
computed stage. That stage's body is a plain load, which stands for the algorithm's reads wherever
only loops and sizes matter. Here is what each means; backend/routines.py has its code.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from tenset.program.dtype import INT32, DType
from tenset.program.expression import Load, cast
from tenset.program.graph import Stage, compute

RANKINGS = ("largest", "smallest")  # these give int32 positions, best first


def _largest(x: np.ndarray) -> np.ndarray:
    """Sorting the reversed line and reversing the result keeps the first of equals first."""
    return x.shape[1] - 1 - np.argsort(x[:, ::-1], 1, kind="stable")[:, ::-1]


# A NaN ranks above all numbers. Totals are rounded at each step, as ONNX Runtime's are.
ROUTINES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "running_sum": lambda x: np.cumsum(x, 1, x.dtype),
    "running_prod": lambda x: np.cumprod(x, 1, x.dtype),
    "largest": _largest,
    "smallest": lambda x: np.argsort(x, 1, kind="stable"),
}


def routine_stage(routine: str, source: str, dtype: DType, shape: tuple[int, ...]) -> Stage:
    """`shape` is the result's, which has the first elements of each line."""
    result = INT32 if routine in RANKINGS else dtype
    stage = compute(
        routine, shape, lambda *at: cast(Load(source, at, dtype), result), "outer along inner"
    )
    return replace(stage, routine=routine)


def is_routine(stage: Stage, earlier: Mapping[str, Stage]) -> bool:
    """Whether a stage from a file is one that `routine_stage` could have made."""
    source, *others = earlier.values()
    return (
        stage.routine in ROUTINES
        and not (others or source.body)
        and len(stage.shape) == len(source.shape) == 3
        and stage.shape[::2] == source.shape[::2]
        and stage.shape[1] <= source.shape[1]
        and stage == routine_stage(stage.routine, source.name, source.dtype, stage.shape)
    )

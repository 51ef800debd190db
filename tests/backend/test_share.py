"""The loops inside a parallel one divide its jobs further."""

import numpy as np
import pytest

from tenset.backend.kernel import compile_kernel
from tenset.backend.targets import host_target
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.steps import Annotation
from tests.backend.test_launch import Watched

ROWS, COLUMNS = 42, 64


def blocked(blocks, *more_steps):
    """`blocks` of 3 groups of rows each."""
    x = placeholder("x", (ROWS, COLUMNS))
    twice = compute("twice", x.shape, lambda i, j: x(i, j) + x(i, j))
    y = compute("y", x.shape, lambda i, j: twice(i, j) + x(i, j))
    steps = [
        ("SP", 2, 0, ROWS, (3, ROWS // blocks // 3), 1),
        ("AN", 2, 0, Annotation.PARALLEL),
        ("AN", 2, 3, Annotation.VECTORIZE),
        *more_steps,
    ]
    graph = ComputeGraph.of([x, twice, y], ["x", "y"])
    return compile_kernel(graph, steps, host_target()).kernel


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_few_blocks_are_shared_row_by_row(blocks, monkeypatch):
    kernel = Watched(blocked(blocks, ("CI", 1)), monkeypatch)
    for count in (1, 2, 5, 18, 64):
        shares = [kernel.rows(task, count, (ROWS, COLUMNS)) for task in range(count)]
        assert shares == [
            [*range(i * ROWS // count, (i + 1) * ROWS // count)] for i in range(count)
        ]
    assert kernel.announced[0] == ROWS


def test_a_loop_in_which_a_stage_is_computed_is_divided_no_further(monkeypatch):
    kernel = Watched(blocked(2, ("CA", 1, 2, 1)), monkeypatch)
    shares = [kernel.rows(task, 18, (ROWS, COLUMNS)) for task in range(18)]
    assert {*map(len, shares)} == {0, 7} and np.concatenate(shares).tolist() == [*range(ROWS)]

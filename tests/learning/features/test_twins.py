"""loops.py and bounds.py must find the very loops that program/replay.py and nest.py do.

The one exception is a stage that is read through a division or a remainder. The featurizer takes
its region to start on a row's edge, so it may count fewer iterations, and never more. Released
models have learnt that.
"""

import math
import statistics

import pytest

from tenset.learning.features import featurize as module
from tenset.program.expression import loads
from tenset.program.index import Index, Nonlinear
from tenset.program.machine import Machine
from tenset.program.nest import loop_nest
from tenset.search.space import Space
from tests.models_for_tests import main_task

MACHINE = Machine(16, 32, 2, 32 << 10, 512 << 10, 32 << 20)
TASKS = {
    "conv": ("float[1,16,14,14] x", "y = Conv<pads=[1,1,1,1]>(x, w)", {"w": (48, 16, 3, 3)}),
    "prime conv": ("float[2,13,17,11] x", "y = Conv<strides=[2,1]>(x, w)", {"w": (29, 13, 3, 3)}),
    "depthwise": ("float[1,24,9,9] x", "y = Conv<group=24>(x, w)", {"w": (24, 1, 3, 3)}),
    "matmul": ("float[3,37,50] x", "m = MatMul(x, w) y = Relu(m)", {"w": (50, 70)}),
    "softmax": ("float[5,7,100] x", "y = Softmax(x)", {}),
    "pool": ("float[1,32,15,15] x", "y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", {}),
}


@pytest.fixture
def assert_agree(monkeypatch):
    states, shares, new_state = [], [1.0], module.new_state

    def kept(tables):
        states.append((tables, new_state(tables)))
        return states[-1][1]

    monkeypatch.setattr(module, "new_state", kept)

    def check(graph, steps):
        assert module.featurize(graph, MACHINE, [steps]).errors == [""]
        tables, state = states.pop()
        fast = [
            (
                plan["outer_depth"],
                loops[: plan["depth"]][["extent", "annotation", "reduces"]].tolist(),
            )
            for row, plan, loops in zip(tables.stages, state.plans, state.loops, strict=False)
            if row["computed"]
        ]
        nest = loop_nest(graph, steps)
        statements = [each for each in nest.statements if each.value]
        estimated = estimated_stages(statements)
        for each, (outer_depth, loops) in zip(statements, fast, strict=True):
            plain = moving(each.outer_loops + each.loops)
            if each.stage.name in estimated:
                ours, theirs = (math.prod(loop[0] for loop in side) for side in (loops, plain))
                shares.append(ours / theirs)
            else:
                assert (outer_depth, loops) == (len(moving(each.outer_loops)), plain), steps
        return nest

    yield check
    assert statistics.median(shares) == max(shares) == 1


def estimated_stages(statements):
    """Those that are read through a division or a remainder, and those that such stages read."""
    found = set()
    for reader in reversed(statements):
        for load in loads(reader.value):
            is_linear = all(
                isinstance(index, Index)
                and not any(isinstance(a, Nonlinear) for a, _ in index.terms)
                for index in load.indices
            )
            if reader.stage.name in found or not is_linear:
                found.add(load.tensor)
    return found & {each.stage.name for each in statements}


def moving(loops):
    parts = ((part.extent, loop) for loop in loops for part in loop.parts)
    return [(extent, loop.annotation, loop.reduces) for extent, loop in parts if extent > 1]


def test_both_find_every_loop_that_ansor_does(assert_agree, reference_nests):
    assert len(reference_nests) == 4723
    for graph, steps, expected in reference_nests:
        statements = assert_agree(graph, steps).statements
        assert [(s.name, s.placement) for s in statements] == [
            (stage["name"], stage["placement"]) for stage in expected
        ]
        for statement, stage in zip(statements, expected, strict=True):
            ours = [
                [loop.name, theirs[1] and loop.extent, loop.annotation]
                for loop, theirs in zip(statement.loops, stage["loops"], strict=True)
            ]
            assert ours == stage["loops"]


@pytest.mark.parametrize("name", TASKS)
def test_every_loop_of_our_programs(assert_agree, name):
    ports, body, weights = TASKS[name]
    task = main_task(ports, body, **weights)
    space = Space(task, MACHINE, 0)
    for _ in range(80):
        assert_agree(*task.paired(space.sample().program))

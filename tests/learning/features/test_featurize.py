import functools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.errors import ProgramError
from tenset.learning.features.encode import MALFORMED
from tenset.learning.features.featurize import MISFIT, featurize
from tenset.learning.features.names import FEATURE_NAMES
from tenset.program.graph import ComputeGraph, compute, count_flops, placeholder
from tenset.program.machine import Machine
from tenset.program.nest import loop_nest
from tenset.search.space import Space
from tests.models_for_tests import main_task

AVX2 = Machine(8, 16, 2, 32 << 10, 512 << 10, 32 << 20)
AVX512 = Machine(16, 32, 2, 32 << 10, 512 << 10, 32 << 20)
CONV = main_task(
    "float[1,16,14,14] x", "c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c)", w=(48, 16, 3, 3)
)


def named(graph, steps, machine=AVX2):
    values, errors = featurize(graph, machine, [steps])
    assert errors == [""]
    return dict(zip(FEATURE_NAMES, 2 ** values[0].astype(float) - 1, strict=True))


def assert_agrees_with_plain_interpreter(graph, steps):
    features = named(graph, steps)
    statements = [each for each in loop_nest(graph, steps).statements if each.value]
    assert round(features["statements"]) == len(statements)
    assert round(features["root_statements"]) == sum(not each.parent for each in statements)
    main = max(
        statements,
        key=lambda each: (
            each.stage.iterations * (count_flops(each.value) + bool(each.stage.reducer) + 0.01)
        ),
    )
    extents = [part.extent for loop in main.outer_loops + main.loops for part in loop.parts]
    assert round(features["statement0.depth"]) == sum(extent > 1 for extent in extents)
    assert features["statement0.redundancy"] == pytest.approx(
        math.prod(extents) / main.stage.iterations, rel=0.01
    )


def test_it_agrees_with_the_plain_interpreter_on_ansors_programs(reference_nests):
    for graph, steps, _ in reference_nests[::20]:
        assert_agrees_with_plain_interpreter(graph, steps)


def test_it_agrees_with_the_plain_interpreter_on_our_programs():
    space = Space(CONV, AVX2, 0)
    for _ in range(150):
        variant, steps = space.sample().program
        assert_agrees_with_plain_interpreter(CONV.variants[variant], steps)


def tiled_matmul(rows, columns, weight_first=False):
    a = placeholder("a", (48, 64))
    b = placeholder("b", (128, 64) if weight_first else (64, 128), is_weight=True)
    c = compute(
        "c", (48, 128), lambda i, j, k: a(i, k) * (b(j, k) if weight_first else b(k, j)), over=(64,)
    )
    steps = [
        ["SP", 2, 0, 48, [rows], 1],
        ["SP", 2, 2, 128, [columns], 1],
        ["RE", 2, [0, 2, 4, 1, 3]],
        ["AN", 2, 0, 3],
        ["AN", 2, 3, 1],
        ["AN", 2, 4, 2],
    ]
    return ComputeGraph.of([a, b, c], ["a", "b", "c"]), steps


def test_a_register_tile_is_counted_against_the_machines_registers():
    narrow, wide = named(*tiled_matmul(6, 16)), named(*tiled_matmul(6, 64), AVX512)
    assert narrow["statement0.tile"] == wide["statement0.tile"] == pytest.approx(0.75, rel=0.01)
    assert narrow["statement0.tile_pressure"] == pytest.approx(15 / 16, rel=0.01)
    assert named(*tiled_matmul(6, 64))["statement0.tile"] == pytest.approx(3, rel=0.01)
    assert narrow["statement0.parallel_jobs"] == pytest.approx(4, rel=0.01)


def test_the_layout_of_packed_weights_makes_no_difference():
    assert named(*tiled_matmul(6, 16)) == named(*tiled_matmul(6, 16, weight_first=True))


numbers = st.integers(-1, 7) | st.just(2**31 - 1)
operands = (
    numbers | st.lists(numbers, max_size=5) | st.sampled_from(["local", None, 1.5, "prefetch"])
)
any_step = st.builds(
    lambda kind, rest: [kind, *rest],
    st.sampled_from(
        ["SP", "FSP", "FFSP", "RE", "FU", "AN", "PR", "SA", "CA", "CR", "CI", "CHR", "CHW", "RF"]
    ),
    st.lists(operands, max_size=5),
)


@functools.cache
def program_of(seed):
    return Space(CONV, AVX2, seed).sample().program


@settings(derandomize=True, deadline=None, max_examples=600)
@given(
    st.integers(0, 20), st.lists(st.tuples(st.integers(0, 30), any_step), min_size=1, max_size=2)
)
def test_damaged_steps_get_a_cause_and_spoil_no_other_program(seed, insertions):
    variant, good = program_of(seed)
    graph, damaged = CONV.variants[variant], list(good)
    for position, step in insertions:
        damaged.insert(position, step)
    values, errors = featurize(graph, AVX2, [good, damaged, good])
    assert errors[::2] == ["", ""] and errors[1] in ("", MALFORMED, MISFIT)
    assert np.isfinite(values).all() and (values[0] == values[2]).all()
    if errors[1]:
        with pytest.raises(ProgramError):
            loop_nest(graph, damaged)

"""Reductions with too few outputs for the cores are cut into stretches."""

import numpy as np
import pytest

from tenset.backend.kernel import compile_open
from tenset.backend.targets import host_target
from tenset.frontend.interpret import Visit
from tenset.measure.reference import relative_error
from tenset.measure.threads import configure_threads, ensure_threads_configured
from tenset.program.evaluate import evaluate
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.machine import machine_of
from tenset.program.nest import loop_nest
from tenset.program.open_graph import at_sizes
from tenset.program.size import Symbol, size_of
from tenset.program.target import parse_target
from tenset.program.task import DIRECT, Task
from tenset.search.space import Space
from tenset.search.stretches import WHOLE, Stretch, stretches_of
from tests.backend import test_open_kernels
from tests.backend.running import error_of, run
from tests.models_for_tests import main_task

MACHINE = machine_of(parse_target("llvm -mcpu=core-avx2"), 18)
CASES = {
    "sum of everything": ("float[307,401] x", "y = ReduceSum(x)", {}),
    "softmax of a few rows": ("float[3,25013] x", "y = Softmax(x)", {}),
    "softmax down a few columns": ("float[4099,11] x", "y = Softmax<axis=0>(x)", {}),
    "pool of a few columns": (
        "float[4099,20] x",
        "a = Constant<value_ints=[0]>() y = ReduceMin(x, a)",
        {},
    ),
    "thin matmul": ("float[3,2053] x", "m = MatMul(x, w) y = Tanh(m)", {"w": (2053, 24)}),
    "small image": ("float[1,67,3,3] x", "y = Conv<pads=[1,1,1,1]>(x, w)", {"w": (16, 67, 3, 3)}),
}


def cut_program(task, seed=0):
    space = Space(task, MACHINE, seed)
    return next(
        each.program
        for each in (space.sample() for _ in range(200))
        if any(isinstance(x, Stretch) and x != WHOLE for x in each.choices.values())
    )


@pytest.mark.parametrize("case", CASES)
def test_a_cut_reduction_is_shared_out_and_computes_the_task(case):
    inputs, body, weights = CASES[case]
    task = main_task(inputs, body, **weights)
    program = cut_program(task)
    graph = task.variants[program.variant]
    roots = loop_nest(graph, program.steps).inside(None)
    assert any(each.stage.name not in graph.by_name and each.loops[0].is_shared for each in roots)
    assert error_of(task, program) < 5e-5


def test_the_bits_do_not_depend_on_the_threads():
    task, before = main_task(*CASES["sum of everything"][:2]), ensure_threads_configured()
    values = np.random.default_rng(0).standard_normal(task.graph.inputs[0].shape, np.float32)
    totals = set()
    for threads in (1, 2, before):
        configure_threads(threads)
        totals.add(run(task, cut_program(task), [values]).tobytes())
    assert len(totals) == 1


def test_a_nan_in_any_stretch_reaches_the_maximum():
    task = main_task("float[100003] x", "y = ReduceMax(x)")
    values = np.ones(100003, np.float32)
    values[50000] = np.nan
    assert np.isnan(run(task, cut_program(task), [values])).all()


@pytest.mark.parametrize("is_along_rows", [True, False])
def test_along_an_open_axis_the_stretches_become_more_or_fewer(is_along_rows):
    length = size_of(Symbol(0, "n0"))
    x = placeholder("x", (3, length) if is_along_rows else (length, 20))
    term = (lambda i, k: x(i, k)) if is_along_rows else (lambda i, k: x(k, i))
    y = compute("y", (3 if is_along_rows else 20,), term, over=(length,))
    graph, example = ComputeGraph.of([x, y], ["x", "y"]), (30000,)
    steps = cut_program(Task("", {DIRECT: at_sizes(graph, example)})).steps
    version = compile_open(graph, steps, host_target(), 18, example, is_general=True)
    for size in (0, 1, 1237, 30000, 100003):
        fixed = at_sizes(graph, (size,))
        values = np.random.default_rng(0).random(fixed.inputs[0].shape, np.float32)
        visit = Visit(None, (size,), fixed, [values], evaluate(fixed, [values]))
        assert relative_error([test_open_kernels.run(version, visit)], [visit.result]) < 1e-5


def test_stretches_make_even_jobs_and_cut_an_outer_axis_where_they_can():
    lengths = [each.length for each in stretches_of((100_000,), 3, 18, 1024, 32)]
    assert [-(-100_000 // each) for each in lengths] == [6, 12, 24, 48]
    assert stretches_of((3, 144, 144), 1, 18, 1024)[0] == Stretch(1, 8)
    assert not stretches_of((1000,), 1, 18, 1024)


def test_enough_outputs_or_one_core_leave_a_sum_whole():
    thin = main_task(*CASES["thin matmul"][:2], w=(2053, 24))
    wide = main_task("float[3,512] x", "y = MatMul(x, w)", w=(512, 1024))
    one_core = machine_of(parse_target("llvm -mcpu=core-avx2"), 1)
    assert Space(thin, one_core, 0).kinds == Space(wide, MACHINE, 0).kinds == ((DIRECT, "chain"),)

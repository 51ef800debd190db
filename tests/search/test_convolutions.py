"""A depthwise convolution and its pointwise neighbours, band by band."""

import math

import pytest

from tenset.backend.kernel import compile_open
from tenset.backend.targets import host_target
from tenset.frontend import convolution_groups
from tenset.learning.models.table import new_model
from tenset.measure.reference import relative_error
from tenset.program.machine import machine_of
from tenset.program.nest import loop_nest
from tenset.program.open_graph import at_sizes
from tenset.program.target import parse_target
from tenset.program.task import DIRECT, Task
from tenset.search.sketch import busy_share
from tenset.search.space import Space
from tenset.tuning.task_search import TaskSearch
from tests.backend import test_open_kernels as open_kernels
from tests.backend.running import error_of
from tests.models_for_tests import main_task

SKYLAKE = parse_target("llvm -mcpu=skylake-avx512")


def inverted_residual(height, width, channels, stride):
    return main_task(
        f"float[1,16,{height},{width}] x",
        f"a = Conv(x, expand, bias) b = Relu(a) "
        f"c = Conv<group={channels}, pads=[1,1,1,1], strides={[stride] * 2}>(b, depthwise) "
        "d = HardSwish(c) y = Conv(d, project)",
        expand=(channels, 16, 1, 1),
        bias=(channels,),
        depthwise=(channels, 1, 3, 3),
        project=(24, channels, 1, 1),
    )


def roots_of(task, candidate):
    return loop_nest(*task.paired(candidate.program)).inside(None)


@pytest.mark.parametrize(
    ("stride", "given", "passes"),
    [
        (1, {"banded": False}, 3),
        (1, {"band_axis": 1, "strip": 0, "band": 1}, 2),
        (1, {"band_axis": 1, "strip": 0, "band": 7}, 1),
        (2, {"band_axis": 1, "strip": 16, "band": 3}, 1),
    ],
)
def test_bands_and_strips_meet_the_padding_at_every_edge(monkeypatch, stride, given, passes):
    monkeypatch.setattr(convolution_groups, "_LEAST_BYTES", 0)
    task = inverted_residual(13, 61, 19, stride)
    space = Space(task, machine_of(SKYLAKE, 2), 0)
    given = {"banded": True, "pad.place": "inline", "parallel": True} | given
    candidate = space.sample(space.presumed()[0].choices | given, is_near=True)
    assert len(roots_of(task, candidate)) == passes
    assert error_of(task, candidate.program) < 1e-5


def test_a_tensor_that_no_cache_holds_is_presumed_to_go_in_strips():
    task = inverted_residual(512, 512, 96, 2)
    (presumed,) = Space(task, machine_of(SKYLAKE, 2), 0).presumed()
    assert presumed.choices["strip"]
    assert all(each.shape[-1] != 96 for each in roots_of(task, presumed))


@pytest.mark.parametrize("cores", [2, 18, 64])
def test_presumed_bands_are_even_or_left(cores):
    task = inverted_residual(112, 112, 96, 2)
    (presumed,) = Space(task, machine_of(SKYLAKE, cores), 0).presumed()
    assert presumed.program == Space(task, machine_of(SKYLAKE, cores), 1).presumed()[0].program
    for root in roots_of(task, presumed):
        jobs = math.prod(loop.extent for loop in root.loops if loop.is_shared)
        assert busy_share(jobs, cores) > 0.85


def test_presumed_programs_serve_open_sizes(monkeypatch):
    case = (
        "float[b, 8, h, w] x",
        "t = Conv(x, a) u = Conv<pads = [1, 1, 1, 1], group = 16>(t, d) v = Conv(u, p) "
        "y = Conv<pads = [1, 1, 1, 1], group = 4>(v, g)",
        {"a": (16, 8, 1, 1), "d": (16, 1, 3, 3), "p": (16, 16, 1, 1), "g": (16, 4, 3, 3)},
        "bhw",
        [(1, 18, 31), (1, 1, 1), (2, 7, 3), (1, 21, 47)],
    )
    monkeypatch.setitem(open_kernels.CASES, "block", case)
    (block, grouped, _), strips = open_kernels.visits_of("block").items(), []
    for graph, visits in (block, grouped):
        task = Task("", {DIRECT: at_sizes(graph, visits[0].sizes)})
        space = Space(task, machine_of(SKYLAKE, 2), 0)
        bands = {"banded": True, "band_axis": 1, "strip": 16, "band": 9}
        candidate = space.sample(space.presumed()[0].choices | bands, is_near=True)
        strips.append(candidate.choices.get("strip"))
        version = compile_open(graph, candidate.program.steps, host_target(), 2, visits[0].sizes)
        for visit in visits:
            assert relative_error([open_kernels.run(version, visit)], [visit.result]) < 1e-5
    assert strips == [16, None]


def test_the_presumed_program_is_tried_first_and_can_breed():
    task = inverted_residual(56, 56, 96, 1)
    search = TaskSearch(0, task, machine_of(SKYLAKE, 2), new_model("random", 0), 0)
    (first,), (presumed,) = search.propose(1, False), search.space.presumed()
    assert (first.program, first.choices) == (presumed.program, presumed.choices)

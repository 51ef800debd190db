import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.errors import ProgramError
from tenset.learning.features.encode import MALFORMED, TOO_LONG
from tenset.learning.features.featurize import MISFIT, TOO_LARGE, featurize
from tenset.learning.features.names import FEATURE_NAMES
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.machine import machine_of
from tenset.program.nest import loop_nest
from tenset.program.steps import BLOCKS, MAX_STEPS, Annotation, Scope
from tenset.program.target import parse_target
from tenset.records.tenset_tasks import read_tenset_tasks

T4 = machine_of(parse_target("cuda -model=t4"), -1)
a, b = placeholder("a", (64, 32)), placeholder("b", (32, 16))
c = compute("c", (64, 16), lambda i, j, k: a(i, k) * b(k, j), "i j", (32,), "k")
d = compute("d", (64, 16), lambda i, j: c(i, j) * 2.0, "i j")
e = compute("e", (64, 16), lambda i, j: d(i, j) + 1.0, "i j")
GRAPH = ComputeGraph.of([a, b, c, d, e], ["a", "b", "e"])
# Two blocks of 32 rows, each with 2 vthreads of 8 threads, which fetch 32 x 4 of `a` together.
TILED = [
    ["CI", 3],
    ["SP", 4, 0, 64, [2, 8, 2], 1],
    ["SP", 2, 2, 32, [4], 1],
    ["RE", 2, [2, 3, 0, 1]],
    ["CA", 2, 4, 2],
    ["CHR", 0, "shared", [2]],
    ["CA", 1, 3, 0],
    ["FU", 1, [0, 1]],
    ["FFSP", 1, 0, [1], 1, 1],
    ["AN", 1, 1, 6],
    ["AN", 5, 0, 5],
    ["AN", 5, 1, 4],
    ["AN", 5, 2, 6],
    ["SA", 1, 0, 8, 1],
    ["PR", 3, 0, "auto_unroll_max_step$16"],
]
# 64 threads share a sum of 32 terms, so half of them idle.
ACROSS_THREADS = [
    ["CI", 3],
    ["SP", 4, 1, 16, [64], 1],
    ["FSP", 2, 2, 1, 1],
    ["AN", 2, 3, 6],
    ["AN", 4, 2, 6],
    ["CA", 2, 4, 0],
    ["AN", 4, 0, 5],
]


def agreed_features(graph, steps):
    """The features by name, after holding them to the plain interpreter."""
    values, errors = featurize(graph, T4, [steps], False)
    assert errors == [""]
    found = dict(zip(FEATURE_NAMES, 2 ** values[0].astype(float) - 1, strict=True))
    statements = {s.stage.name: s for s in loop_nest(graph, steps).statements if s.value}
    assert round(found["statements"]) == len(statements)

    def kernel(statement):
        return kernel(statements[statement.parent[0]]) if statement.parent else statement

    def figures(root):
        inside = [s for s in statements.values() if kernel(s) is root]

        def bound(*annotations):
            loops = root.loops
            return math.prod(loop.extent for loop in loops if loop.annotation in annotations)

        shared = sum(4 * math.prod(s.shape) for s in inside if s.scope == Scope.SHARED)
        return [bound(*BLOCKS), bound(Annotation.THREAD_X), bound(Annotation.VTHREAD), shared]

    ours = [found[f"gpu.{name}"] for name in ("blocks", "threads", "vthreads", "shared_memory")]
    ours = np.multiply(ours, [T4.cores, 1, 1, T4.l1_bytes])
    if found["gpu.threads"]:
        kernels = [figures(s) for s in statements.values() if not s.parent]
        assert any(np.allclose(ours, each, rtol=0.01) for each in kernels), (ours, kernels)
    return found


def test_a_shared_stage_spans_the_threads_of_its_block():
    nest = loop_nest(GRAPH, TILED)
    assert [(s.name, s.scope, s.shape) for s in nest.statements if s.value] == [
        ("a.shared", Scope.SHARED, (32, 4)),
        ("c", Scope.LOCAL, (2, 16)),
        ("e", Scope.GLOBAL, (64, 16)),
    ]
    assert [line.strip() for line in str(nest).splitlines() if "for" not in line][:6] == [
        "blockIdx.x i.0 in 2:",
        "vthread i.1 in 2:",
        "threadIdx.x i.2 in 8:",
        "# c: unroll up to 16",
        "threadIdx.x ax0@ax1@.1 in 8:",
        "a.shared = ...",
    ]
    found = agreed_features(GRAPH, TILED)
    names = ("threads", "vthreads", "local_memory", "barriers", "reduction_threads")
    assert [found[f"gpu.{name}"] for name in names] == pytest.approx([8, 2, 64, 8, 1], rel=0.01)


def test_threads_that_share_a_reduction_keep_their_number():
    reduction = loop_nest(GRAPH, ACROSS_THREADS).statements[2]
    assert reduction.scope == Scope.SHARED and reduction.loops[-1].extent == 64
    assert [limit for _, limit in reduction.guards] == [32]
    assert round(agreed_features(GRAPH, ACROSS_THREADS)["gpu.reduction_threads"]) == 64


def test_threads_that_walk_down_a_column_scatter():
    def scatter(loop):
        steps = [["CI", 3], ["RE", 4, [1 - loop, loop]], ["AN", 4, 0, 5], ["AN", 4, 1, 6]]
        return featurize(GRAPH, T4, [steps]).values[0, FEATURE_NAMES.index("gpu.scatter")]

    assert scatter(0) > scatter(1)


@pytest.mark.parametrize(
    "steps",
    [
        [["CI", 3], ["CR", 3]],
        [["CA", 3, 4, 0], ["CI", 3]],
        [["CI", 3], ["CHW", 2, "local"], ["CA", 4, 5, 0]],
        [["SP", 2, 2, 32, [4], 1], ["CHW", 2, "local"]],
        [["SP", 2, 2, 32, [4], 1], ["CHR", 0, "local", [2]], ["CI", 4], ["RF", 3, 3, 0]],
        [["SP", 4, 1, 16, [4], 1], ["FSP", 2, 2, 0, 1], ["RE", 2, [3, 0, 1, 2]], ["RF", 2, 0, 2]],
    ],
)
def test_steps_in_unusual_orders_replay_in_both(steps):
    assert not agreed_features(GRAPH, steps)["gpu.threads"]


def test_public_cuda_programs_featurize(public_gpu):
    tasks = {
        task.key: task for path in public_gpu.rglob("*.pkl") for task in read_tenset_tasks(path)
    }
    count = 0
    for log in public_gpu.rglob("*.json"):
        inputs = [json.loads(line)["i"] for line in log.read_text().splitlines()]
        graph, programs = tasks[inputs[0][0][0]].graph, [each[1][1] for each in inputs]
        count += featurize(graph, T4, programs).errors.count("")
        for steps in programs[::40]:
            assert agreed_features(graph, steps)["gpu.threads"]
    assert count == 6647


json_values = st.recursive(
    st.integers(-2, 12)
    | st.sampled_from([2**31 - 1, 2**31, -(2**63), 2**64, None, True, 1.0, 0.5, "", "shared"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("k"), inner),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.sampled_from([TILED, ACROSS_THREADS]),
    st.lists(st.tuples(st.integers(0, 14), st.integers(0, 5), json_values), min_size=1, max_size=3),
)
def test_any_json_value_in_a_step_spoils_no_other_program(good, changes):
    damaged = [list(step) for step in good]
    for number, position, value in changes:
        step = damaged[number % len(damaged)]
        step[position % len(step)] = value
    values, errors = featurize(GRAPH, T4, [damaged, good])
    assert errors[0] in ("", MALFORMED, MISFIT) and np.isfinite(values).all()
    assert (values[1] == featurize(GRAPH, T4, [good]).values[0]).all() and not errors[1]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([["CR", 2]] * (MAX_STEPS + 1), TOO_LONG),
        ([["SP", 2, 0, 64, [1] * 100_000, 1]], MISFIT),
        ([["CHW", 2, "local"]] * 100, MISFIT),
        ([["AN", 2, 0, 12]], MISFIT),
        (
            [["SP", 4, 0, 64, [2**30, 2**30], 1], ["FU", 4, [1, 2]], ["AN", 4, 1, 6]],
            MISFIT,
        ),
    ],
)
def test_programs_past_a_limit_are_refused(steps, cause):
    assert featurize(GRAPH, T4, [steps]).errors == [cause]
    with pytest.raises(ProgramError):
        loop_nest(GRAPH, steps)


def test_a_huge_task_is_refused():
    huge = compute("huge", (2**30,) * 3, lambda i, j, k: a(0, 0))
    assert featurize(ComputeGraph.of([a, huge], ["a", "huge"]), T4, [[]]).errors == [TOO_LARGE]

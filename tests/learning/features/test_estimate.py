"""The analytical estimate, against sums that can be done by hand."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.learning.features.estimate.kernel import estimate_of
from tenset.learning.features.estimate.reading import column
from tenset.learning.features.featurize import featurize
from tenset.program.machine import Backend, machine_of, measuring_machine
from tenset.program.nest import loop_nest
from tenset.program.processors import PROCESSORS
from tenset.program.target import parse_target
from tenset.search.space import Space
from tenset.tuning.task_search import features_of
from tests.models_for_tests import main_task

SKYLAKE, ARM = "llvm -mcpu=skylake-avx512", "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"
MATMUL = main_task("float[384,256] x", "y = MatMul(x, w)", w=(256, 256))
TASKS = [
    MATMUL,
    main_task(
        "float[1,24,15,15] x", "c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c)", w=(40, 24, 3, 3)
    ),
    main_task("float[1,48,9,9] x", "y = Conv<group=4, pads=[1,1,1,1]>(x, w)", w=(48, 12, 3, 3)),
    main_task("float[1,3,33,33] x", "y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(x)"),
    main_task("float[7,300] x", "y = Softmax(x)"),
    main_task("float[1,1] x", "y = Tanh(x)"),
    main_task("float[1,9000] x", "y = MatMul(x, w)", w=(9000, 5)),
    main_task("double[20,30] x, double[30,17] z", "y = MatMul(x, z)"),
    main_task(
        "float[2,40,32] q, float[2,32,50] k, float[2,50,32] v",
        "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)",
    ),
]


def machine(target=SKYLAKE, cores=1):
    return machine_of(parse_target(target), cores)


def estimate(task=MATMUL, on=None, weight_bytes=0, **choices):
    on = on or machine()
    given = {"sketch": ("direct", "chain"), "row_block": 8, "column_block": 1, "parallel": True}
    given |= {"columns_first": True, "by_columns": True, "unroll": (0, 2), "prefetch": True}
    candidate = Space(task, on, 0).sample(given | choices, is_near=True)
    assert all(candidate.choices[name] == choices[name] for name in choices)
    return estimate_of(*task.paired(candidate.program), on, weight_bytes)


@pytest.mark.parametrize(
    ("target", "tile", "gflops"),
    [
        (SKYLAKE, (6, 64), 2.7 * 64),
        ("llvm -mcpu=znver4", (6, 64), 3.6 * 32),  # which takes two turns for 512 bits
        ("llvm -mcpu=znver3", (6, 16), 3.2 * 32),
        (ARM, (6, 16), 2.5 * 16),
    ],
)
def test_a_good_tile_is_near_the_peak_and_bound_by_it(target, tile, gflops):
    found, peak = estimate(on=machine(target), tile=tile), MATMUL.graph.flops / gflops / 1e9
    assert found.peak_seconds == pytest.approx(peak) and found.bound == "multiply-adds"
    assert 1 < found.seconds / peak < 1.3


@pytest.mark.parametrize(
    ("tile", "bound", "least"),
    [((2, 16), "latency", 3), ((8, 64), "spills", 1.4), ((24, 16), "loads", 1.05)],
)
def test_each_fault_of_a_tile_costs_time_and_is_named(tile, bound, least):
    found = estimate(tile=tile)
    assert found.bound == bound and found.seconds > least * estimate(tile=(6, 64)).seconds


def test_one_row_is_bound_by_wherever_the_networks_weights_lie():
    task = main_task("float[1,1024] x", "y = MatMul(x, w)", w=(1024, 1024))
    cold, cached = (estimate(task, weight_bytes=each, tile=(1, 128)) for each in (1 << 30, 4 << 20))
    rates = PROCESSORS["skylake-avx512"].rates
    assert (cold.bound, cached.bound) == ("memory", "L3")
    assert cold.seconds == pytest.approx((4 << 20) / rates.memory / 2.7e9, rel=0.05)
    assert cold.seconds / cached.seconds == pytest.approx(rates.l3 / rates.memory, rel=0.1)


def test_many_cores_cannot_read_faster_than_their_socket():
    task = main_task("float[1,1024] x", "y = MatMul(x, w)", w=(1024, 8192))
    seconds = estimate(task, machine(cores=64), tile=(1, 128)).seconds
    assert seconds == pytest.approx((32 << 20) / PROCESSORS["skx"].rates.socket / 2.7e9, rel=0.1)


def test_what_each_core_reads_still_counts_where_the_socket_bounds_them_all():
    task = main_task("float[48,2304] x", "y = MatMul(x, w)", w=(2304, 256))
    given = {"on": machine(cores=64), "columns_first": True, "prefetch": True}
    narrow, wide = (estimate(task, tile=tile, **given) for tile in ((12, 16), (6, 32)))
    assert narrow.bound == wide.bound == "memory" and wide.seconds > 1.25 * narrow.seconds


def test_prefetching_hides_the_weights_that_a_panels_first_tile_waits_for():
    task = main_task("float[48,1024] x", "y = MatMul(x, w)", w=(1024, 1024))
    without, with_it = (estimate(task, tile=(6, 64), prefetch=x).seconds for x in (False, True))
    assert without > 1.15 * with_it


def test_a_serial_program_on_many_cores_is_bound_by_the_idle_ones():
    found = estimate_of(MATMUL.graph, [], machine(cores=8), 0)
    assert found.bound == "idle cores"
    assert found.seconds == pytest.approx(
        estimate_of(MATMUL.graph, [], machine(), 0).seconds, rel=0.02
    )


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(TASKS),
    st.sampled_from([SKYLAKE, ARM, "llvm", "llvm -mcpu=znver3"]),
    st.sampled_from([1, 2, 18, 64]),
    st.integers(0, 99),
)
def test_any_program_has_a_time_that_depends_on_nothing_else(task, target, cores, seed):
    on = machine(target, cores)
    space, ideals = Space(task, on, seed), set()
    programs = [space.sample().program for _ in range(12)]
    for variant in {each.variant for each in programs}:
        own = [each.steps for each in programs if each.variant == variant]
        rows, errors = featurize(task.variants[variant], on, own)
        assert not any(errors)
        assert np.array_equal(rows[::-1], featurize(task.variants[variant], on, own[::-1]).values)
        ratios = column(rows, "physics.estimate")
        assert (ratios > (0.2 if "winograd" in variant else 0.75)).all() and (ratios < 1e5).all()
        ideals |= set(column(rows, "physics.ideal_microseconds").tolist())
    assert len(ideals) == 1  # or variants' scores would not compare


@pytest.mark.parametrize("cores", [3, 18])
def test_idle_cores_follow_from_the_jobs_that_the_backend_makes(cores):
    """The twin of program/sharing.py."""
    on = machine(cores=cores)
    space, compared = Space(MATMUL, on, 0), 0
    for program in (space.sample().program for _ in range(200)):
        nest = loop_nest(*MATMUL.paired(program))
        if len(roots := nest.inside(None)) == 1 and not roots[0].guards:
            jobs = math.prod(loop.extent for loop in roots[0].loops if loop.is_shared)
            rows = featurize(MATMUL.variants[program.variant], on, [program.steps]).values
            idle = 1 - jobs / cores / math.ceil(jobs / cores)
            assert column(rows, "physics.idling")[0] == pytest.approx(idle, abs=0.05)
            compared += 1
    assert compared > 30


def test_a_record_is_estimated_on_the_cpu_that_ran_it():
    target = parse_target("llvm -mcpu=znver3 -model=amd-epyc-znver5")
    measuring = measuring_machine(target, 2, Backend.TENSET)
    assert (measuring.processor.name, measuring.lanes) == ("znver5", 8)
    assert machine_of(target, 2).processor.name == "znver3"
    assert machine("llvm -mcpu=skylake-avx512 -model=platinum-8272").cpu == "cascadelake"
    assert machine("llvm -mtriple=aarch64-linux-gnu").processor.name == "neoverse-n1"


def test_a_shifted_tile_of_columns_leaves_a_joined_operand_in_vectors():
    body = "j = Concat<axis=1>(x, z) r = Relu(j) y = Conv(r, w)"
    task = main_task("float[1,96,14,14] x, float[1,32,14,14] z", body, w=(128, 128, 1, 1))
    on = machine("llvm -mcpu=znver5", 2)
    space, side_work = Space(task, on, 0), []
    for program in (space.sample().program for _ in range(400)):
        steps = program.steps
        is_shifted = any(x[0] == "PR" and tuple(x[2:]) == (3, "shift_tail") for x in steps)
        if program.variant == "rows" and is_shifted and sum(x[0] == "CA" for x in steps) == 2:
            side_work += [*column(features_of(task, on, [program]), "physics.side_work")]
    assert side_work and np.median(side_work) < 0.2


def test_padding_that_each_load_branches_on_takes_most_of_a_narrow_tiles_instructions():
    task = main_task("float[1,256,7,7] x", "y = Conv<pads=[1,1,1,1]>(x, w)", w=(256, 256, 3, 3))
    space, issuing = Space(task, machine(), 0), {False: [], True: []}
    for candidate in (space.sample() for _ in range(600)):
        if candidate.program.variant == "direct" and candidate.choices["tile"] == (7, 16):
            row = features_of(task, machine(), [candidate.program])
            is_tested = bool(column(row, "statement0.conditions").item())
            issuing[is_tested].append(column(row, "physics.issuing").item())
    assert min(issuing[True]) > 2 * min(issuing[False])

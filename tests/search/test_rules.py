"""Whatever a sketch writes must compile, and compute what the unscheduled graph does."""

import pytest

from tenset.program.machine import machine_of
from tenset.program.nest import loop_nest
from tenset.program.steps import Annotation
from tenset.program.target import parse_target
from tenset.search.space import Space
from tests.backend.running import error_of
from tests.models_for_tests import main_task

MACHINES = [
    machine_of(parse_target(text), 2)
    for text in ("llvm -mcpu=core-avx2", "llvm -mcpu=skylake-avx512", "llvm")
]
CASES = {
    "3x3 with prime sizes": (
        "float[2,11,13,7] x",
        "c = Conv<pads=[1,1,1,1]>(x, w, b) y = Relu(c)",
        {"w": (19, 11, 3, 3), "b": (19,)},
    ),
    "5x5": ("float[1,8,9,9] x", "y = Conv<pads=[2,1,2,3]>(x, w)", {"w": (16, 8, 5, 5)}),
    "1x1 after a prologue": (
        "float[1,24,7,7] x",
        "r = Relu(x) y = Conv(r, w)",
        {"w": (40, 24, 1, 1)},
    ),
    "strided and dilated": (
        "float[1,5,17,17] x",
        "y = Conv<strides=[2,3], dilations=[2,1], pads=[2,1,2,1]>(x, w)",
        {"w": (24, 5, 3, 3)},
    ),
    "grouped": (
        "float[1,24,9,9] x",
        "y = Conv<group=2, pads=[1,1,1,1]>(x, w)",
        {"w": (24, 12, 3, 3)},
    ),
    "depthwise": (
        "float[1,29,11,11] x",
        "y = Conv<group=29, pads=[1,1,1,1], strides=[2,2]>(x, w)",
        {"w": (29, 1, 3, 3)},
    ),
    "1-D": ("float[1,6,37] x", "y = Conv<pads=[2,2]>(x, w)", {"w": (17, 6, 5)}),
    "3-D": ("float[1,4,5,6,7] x", "y = Conv<pads=[1,1,1,1,1,1]>(x, w)", {"w": (16, 4, 3, 3, 3)}),
    "transposed": (
        "float[1,16,5,5] x",
        "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)",
        {"w": (16, 3, 4, 4)},
    ),
    "dense": ("float[1,67] x", "m = MatMul(x, w) y = Tanh(m)", {"w": (67, 101)}),
    "batched matmul": (
        "float[3,13,20] q, float[3,17,20] k",
        "t = Transpose<perm=[0,2,1]>(k) y = MatMul(q, t)",
        {},
    ),
    "max pool": (
        "float[1,20,11,11] x",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
        {},
    ),
    "softmax": ("float[3,5,37] x", "y = Softmax(x)", {}),
    "softmax down columns": ("float[7,41] x", "y = Softmax<axis=0>(x)", {}),
    "layer norm": ("float[13,75] x", "y = LayerNormalization(x, g, b)", {"g": (75,), "b": (75,)}),
    "instance norm": (
        "float[2,19,6,7] x",
        "y = InstanceNormalization(x, g, b)",
        {"g": (19,), "b": (19,)},
    ),
    "sum of everything": ("float[13,43] x", "y = ReduceSum(x)", {}),
    "concat": ("float[5,13] a, float[5,30] b", "c = Concat<axis=1>(a, b) y = Sigmoid(c)", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_sampled_programs_compute_the_task(case):
    inputs, body, weights = CASES[case]
    task = main_task(inputs, body, **weights)
    for seed, machine in enumerate(MACHINES):
        space = Space(task, machine, seed)
        assert not space.is_generic
        samples = [space.mutate(space.sample()).program for _ in range(60)]
        assert {program.variant for program in samples} == set(task.variants)
        for program in {program.variant: program for program in samples}.values():
            assert error_of(task, program) < 5e-5, loop_nest(
                task.variants[program.variant], program.steps
            )


def test_a_3x3_convolution_has_winograd_variants():
    inputs, body, weights = CASES["3x3 with prime sizes"]
    assert {"winograd2", "winograd4", "rows"} <= set(main_task(inputs, body, **weights).variants)


def test_register_tiles_follow_the_machine():
    task = main_task("float[48,64] x", "y = MatMul(x, w)", w=(64, 128))
    avx2, avx512, _ = (
        {Space(task, machine, seed).sample().choices["tile"] for seed in range(400)}
        for machine in MACHINES
    )
    assert (6, 16) in avx2 and (6, 64) not in avx2
    assert (6, 64) in avx512 and all(columns % 16 == 0 for _, columns in avx512)


def test_a_task_that_no_rule_fits_is_still_parallel_and_vectorized():
    task = main_task("float[300,400] x", "m = ReduceMax(x) y = Sub(x, m)")
    space = Space(task, MACHINES[0], 0)
    program = space.sample().program
    nest = loop_nest(task.graph, program.steps)
    annotations = {loop.annotation for loop in nest.statements[-1].loops}
    assert space.is_generic and {Annotation.PARALLEL, Annotation.VECTORIZE} <= annotations
    assert error_of(task, program) < 1e-6

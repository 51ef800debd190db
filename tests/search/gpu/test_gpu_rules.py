import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tenset.backend.cuda.nvcc import compile_kernel
from tenset.measure.example import TOLERANCE
from tenset.measure.gpu_trial import gpu_target
from tenset.program.evaluate import evaluate
from tenset.program.graph import ComputeGraph, placeholder
from tenset.program.operators.variants import task_of
from tenset.program.routines import ROUTINES, routine_stage
from tenset.search.gpu.estimate import estimate_of
from tenset.search.space import Space
from tenset.tuning.task_search import features_of
from tests.gpu_runs import H100, error_of, gpu_task, run

TILES, ROWS, DIRECT = ("matrix", "tiles"), ("direct", "rows"), ("direct", "direct")
CONV = "float[1,16,11,9] x", "a = Conv<pads=[1,1,1,1]>(x, w, b) y = Relu(a)"
CHANNELS_LAST = "t = Transpose<perm=[0,3,1,2]>(x) a = Conv<pads=[1,1,1,1]{}>(t, w) y = Relu(a)"
FILTERS = {"w": (24, 16, 3, 3), "b": (24,)}
PADDED = "float[1,9,9,32] x", CHANNELS_LAST.format(""), {"w": (8, 32, 3, 3)}
SOFTMAX = "float[5,300] x", "y = Softmax(x)"
# The task, its sketch, and the choices that make the kind of kernel.
KINDS = {
    "a tile in slices": (*CONV, FILTERS, TILES, {"threads": 512, "parts": 1}),
    "a sum in parts": (*CONV, FILTERS, TILES, {"parts": 2}),
    "winograd 2": (*CONV, FILTERS, ("winograd2", "winograd"), {}),
    "winograd 4": (*CONV, FILTERS, ("winograd4", "winograd"), {}),
    "padded vectors": (*PADDED, TILES, {}),
    "padding whose rows are whole": (*PADDED, DIRECT, {"slices": 4}),
    "groups": (
        "float[2,7,7,24] x", CHANNELS_LAST.format(",group=3"), {"w": (12, 8, 3, 3)}, TILES, {}
    ),
    "depthwise": (
        "float[1,9,9,24] x", CHANNELS_LAST.format(",group=24"), {"w": (24, 1, 3, 3)}, DIRECT,
        {"rows": 4, "vectors": True},
    ),
    "transposed": (
        "float[1,8,5,5] x", "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)",
        {"w": (8, 12, 4, 4)}, TILES, {},
    ),
    "prime sizes": ("float[37,131] x", "y = MatMul(x, w)", {"w": (131, 29)}, TILES, {}),
    "two activations": (
        "float[3,20,16] x, float[3,24,16] k", "t = Transpose<perm=[0,2,1]>(k) y = MatMul(x, t)",
        {}, TILES, {},
    ),
    "thin": (
        "float[1,1030] x", "y = MatMul(x, w)", {"w": (1030, 20)}, DIRECT, {"slices": 16, "parts": 4}
    ),
    "softmax in a warp": (*SOFTMAX, {}, ROWS, {"across": 8, "threads": 32}),
    "softmax in warps": (*SOFTMAX, {}, ROWS, {"across": 128, "vectors": True}),
    "softmax down columns": ("float[2,40,12] x", "y = Softmax<axis=1>(x)", {}, DIRECT, {}),
    "norm": ("float[7,96] x", "y = LayerNormalization(x, s)", {"s": (96,)}, ROWS, {}),
    "pool": ("float[1,8,9] x", "y = MaxPool<kernel_shape=[3], pads=[1,1]>(x)", {}, DIRECT, {}),
    "one sum of all": ("float[33,17] x", "y = ReduceSum<keepdims=0>(x)", {}, ROWS, {}),
    "joined arrays": (
        "float[3,8] x, float[3,6] z", "a = Concat<axis=1>(x, z, z) y = Tanh(a)", {}, DIRECT,
        {"vectors": True},
    ),
    "one element": ("float[1,1] x", "y = MatMul(x, w)", {"w": (1, 1)}, DIRECT, {}),
}  # fmt: skip


def program_for(task, sketch, choices, seed=0):
    """One within the limits that has those choices."""
    space = Space(task, H100, seed)
    assert sketch in space.kinds
    while True:
        found = space.sample({"sketch": sketch, **choices})
        assert all(found.choices.get(name, value) == value for name, value in choices.items())
        if estimate_of(*task.paired(found.program), H100, 0):
            return found.program


def error_in(task, program, given=None):
    return error_of(task.graph, program.steps, task.variants[program.variant], given)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel_computes_its_graph_and_has_features(gpu, kind):
    inputs, body, weights, sketch, choices = KINDS[kind]
    program = program_for(task := gpu_task(inputs, body, **weights), sketch, choices)
    assert error_in(task, program) < TOLERANCE
    assert np.isfinite(features_of(task, H100, [program])).all()


@settings(max_examples=5, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.tuples(*[st.integers(2, 70)] * 3), st.integers(0, 1000))
def test_any_tile_fits_any_matrix(gpu, sizes, seed):
    rows, depth, columns = sizes
    task = gpu_task(f"float[{rows},{depth}] x", "y = MatMul(x, w)", w=(depth, columns))
    assert error_in(task, program_for(task, TILES, {}, seed)) < TOLERANCE


def test_rows_that_are_flat_masked_or_nan_stay_apart(gpu):
    task, x = gpu_task(*SOFTMAX), np.zeros((5, 300), np.float32)
    x[1, 7:], x[2], x[3, 299], x[4] = -np.inf, -np.inf, np.nan, 1e30
    program = program_for(task, ROWS, {"across": 128, "vectors": True})
    compiled = compile_kernel(*task.paired(program), gpu_target())
    y = run(compiled, task.graph, [x], np.empty_like(x))
    assert np.isnan(y[2:4]).all() and not y[1, 7:].any()
    np.testing.assert_allclose(y[[0, 1, 4], 0], [1 / 300, 1 / 7, 1 / 300], 1e-6)


def test_a_product_of_whole_numbers_is_exact_and_a_nan_keeps_to_its_row(gpu):
    task = gpu_task("float[37,131] x", "y = MatMul(x, w)", w=(131, 29))
    x, w = (
        np.random.default_rng(0).integers(-9, 9, s.shape).astype("f") for s in task.graph.inputs
    )
    x[36, 130] = np.nan
    compiled = compile_kernel(*task.paired(program_for(task, TILES, {})), gpu_target())
    y = run(compiled, task.graph, [x, w], np.empty((37, 29), np.float32))
    np.testing.assert_array_equal(y, x @ w)


def test_no_thread_adds_so_many_terms_that_float32_drifts(gpu):
    task = gpu_task("float[1,2000000] x", "y = MatMul(x, w)", w=(2000000, 1))
    given = [np.full(stage.shape, 0.1, np.float32) for stage in task.graph.inputs]
    program = program_for(task, DIRECT, {"slices": 1, "parts": 4})
    assert error_in(task, program, given) < TOLERANCE


@pytest.mark.parametrize("routine", ROUTINES)
def test_routines_keep_the_order_of_equals_and_rank_a_nan_highest(gpu, routine):
    x = np.random.default_rng(0).integers(-2, 3, (2, 40, 3)).astype(np.float32)
    x[1, [5, 9], 1] = np.nan
    source = placeholder("x", x.shape)
    stage = routine_stage(routine, "x", source.dtype, (2, 40 if "running" in routine else 25, 3))
    task = task_of(ComputeGraph.of([source, stage], ["x", stage.name]), is_for_gpu=True)
    expected = evaluate(task.graph, [x])
    compiled = compile_kernel(*task.paired(Space(task, H100, 0).sample().program), gpu_target())
    np.testing.assert_array_equal(run(compiled, task.graph, [x], np.empty_like(expected)), expected)

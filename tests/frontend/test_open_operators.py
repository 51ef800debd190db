"""Operators are imported once, and held to ONNX Runtime at many sizes, shapes, axes and bounds."""

from contextlib import suppress
from functools import partial
from itertools import permutations, product

import numpy as np
import pytest

from fuzz.differential import open_faults
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.onnx_runtime import open_session
from tests.compiling import TARGETS, compiled

LENGTHS = (0, 1, 2, 3, 7)
IMAGES = [(0, 2, 4, 4), *((2, 2, h, w) for h, w in enumerate((3, 1, 7, 2, 4, 11, 1, 6, 5)))]
MATRICES = list(product(LENGTHS, repeat=2))
BLOCKS = [(2, 3, 4), (1, 3, 1), (2, 0, 3)]


def floats(*numbers):
    return np.array(numbers, "float32")


@pytest.fixture
def agrees(parse_onnx):
    """Each run lists the inputs: an array, a list of integers, or a random tensor's shape."""

    def check(inputs, body, runs, opset=21, outputs="y", compiles=False, **weights):
        results = ", ".join(f"float[] {name}" for name in outputs.split())
        model = parse_onnx(f"({inputs}) => ({results}) {{ {body} }}", opset, **weights)
        for output in model.graph.output:
            output.ClearField("type")
        network, session = import_network(model, "m.onnx"), open_session(model, 1, False)
        random, compared = np.random.default_rng(0), 0
        names = [port.name for port in network.inputs]
        ours_of = compiled(network, max(TARGETS)) if compiles else partial(interpret, network)
        for run in runs:
            arrays = [
                random.standard_normal(x, "float32") if isinstance(x, tuple) else np.asarray(x)
                for x in run
            ]
            try:
                expected = session.run(None, dict(zip(names, arrays, strict=True)))
            except Exception:  # what ONNX Runtime refuses may run here, but must not crash
                with suppress(TensetError):
                    ours_of(arrays)
                continue
            for ours, theirs in zip(ours_of(arrays), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, 1e-4, 2e-5, err_msg=str(run), strict=True)
            compared += 1
        assert compared > 1
        return network

    return check


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape = [2, 3], strides = [2, 2]>(x)",
        "MaxPool<kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 0, 1], ceil_mode = 1>(x)",
        'MaxPool<kernel_shape = [3, 2], strides = [2, 2], auto_pad = "SAME_LOWER">(x)',
        "AveragePool<kernel_shape = [3, 2], strides = [3, 2]>(x)",
        "AveragePool<kernel_shape = [3, 2], dilations = [2, 1], pads = [2, 1, 2, 0]>(x)",
        "AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1, "
        "count_include_pad = 1>(x)",
        "LpPool<kernel_shape = [2, 2], strides = [1, 2]>(x)",
        "GlobalLpPool(x)",
        "GlobalAveragePool(x)",
        'Conv<strides = [2, 1], auto_pad = "SAME_UPPER">(x, w, b)',
        "Conv<pads = [2, 0, 1, 1], dilations = [1, 2]>(x, w, b)",
        "ConvTranspose<strides = [2, 3], pads = [1, 1, 0, 0]>(x, w, b)",
        'ConvTranspose<strides = [2, 3], auto_pad = "SAME_UPPER">(x, w)',
        "ConvTranspose<strides = [3, 4], output_shape = [10, 14]>(x, w)",
        "InstanceNormalization(x, b, b)",
        "BatchNormalization(x, b, b, b, b)",
        "LRN<size = 3>(x)",
        "SpaceToDepth<blocksize = 2>(x)",
    ],
)
def test_images_of_any_size(agrees, node):
    runs = [[shape] for shape in [*IMAGES, (1, 2, 3, 3)]]
    agrees("float[n, c, h, v] x", f"y = {node}", runs, 21, w=(2, 2, 3, 3), b=(2,))


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_weights_of_any_size(agrees, operator):
    runs = [[(2, c, 9), (c, c, k)] for c, k in product((1, 3), (1, 2, 5))]
    agrees("float[n, c, h] x, float[f, d, k] w", f"y = {operator}<strides = [2]>(x, w)", runs)


@pytest.mark.parametrize("order", [0, 1])
def test_the_indices_of_a_pool_are_of_its_first_maxima(agrees, order):
    agrees(
        "float[n, c, h, w] x",
        f"""r = Round(x) y, i = MaxPool<kernel_shape = [3, 2], strides = [2, 1],
            pads = [1, 1, 1, 0], storage_order = {order}>(r)""",
        [[shape] for shape in IMAGES],
        outputs="y i",
    )


def test_batch_normalization_in_training_mode(agrees):
    body = "y, m, v = BatchNormalization<training_mode = 1>(x, a, b, c, d)"
    weights = dict.fromkeys("abcd", (2,))
    agrees("float[n, 2, h, w] x", body, [[s] for s in IMAGES[2:]], outputs="y m v", **weights)


@pytest.mark.parametrize(
    "settings",
    [
        'mode = "nearest"',
        'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"',
        'mode = "nearest", coordinate_transformation_mode = "align_corners"',
        'mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"',
        'mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric"',
        'mode = "linear", antialias = 1',
        'mode = "cubic", exclude_outside = 1',
    ],
)
def test_resizes_by_any_scale_or_size(agrees, settings):
    x, node = "float[n, 2, h, w] x", f"y = Resize<{settings}>"
    for scales in (floats(1, 1, 2, 3), floats(1, 1, 0.7, 1.25)):
        agrees(x, f'{node}(x, "", s)', [[shape] for shape in IMAGES[:5]], s=scales)
    scales = [floats(1, 1, 1, 0.6), floats(1, 1, 2.3, 1.1)]
    agrees(f"{x}, float[4] s", f'{node}(x, "", s)', zip(IMAGES[2:4], scales, strict=True))
    sizes = [[2, 2, 1, 6], [2, 2, 4, 3]]
    agrees(f"{x}, int64[4] s", f'{node}(x, "", "", s)', zip(IMAGES[3:5], sizes, strict=True))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_crops_by_a_region_that_is_an_input(agrees, mode):
    agrees(
        "float[n, 2, h, w] x, float[4] r, int64[2] s",
        f"""y = Resize<mode = "{mode}", coordinate_transformation_mode = "tf_crop_and_resize",
            extrapolation_value = 7.0, axes = [2, 3]>(x, r, "", s)""",
        product(IMAGES[2:4], [floats(0.1, -0.3, 0.8, 1.2)], [[1, 5], [4, 9]]),
    )


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resizes_that_keep_the_aspect_ratio(agrees, policy):
    agrees(
        "float[n, 2, h, w] x, int64[2] s",
        f"""y = Resize<mode = "linear", keep_aspect_ratio_policy = "{policy}", axes = [2, 3]>(
            x, "", "", s)""",
        product(IMAGES[2:6], [[7, 5]]),
    )


def test_a_whole_scale_is_a_view_with_a_simple_size(agrees):
    runs = [[shape] for shape in IMAGES]
    network = agrees("float[n, 2, h, w] x", 'y = Resize(x, "", s)', runs, s=floats(1, 1, 2, 3))
    (n, c, h, w), (kernel,) = network.inputs[0].shape, network.nodes
    assert network.outputs[0].shape == (n, c, 2 * h, 3 * w)
    assert len(kernel.graph.inputs) == 1


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_of_any_width(agrees, mode):
    x, node = "float[m, n] x", f'y = Pad<mode = "{mode}">'
    pads = [[0, 2, 0, 1], [1, -1, 0, 2], [0, 1, -1, -1], [-1, 0, 0, -1], [0, 9, 0, 0]]
    for each in pads[:4]:
        agrees(x, f"{node}(x, p)", [[shape] for shape in MATRICES], p=np.array(each))
    agrees(f"{x}, int64[k] p", f"{node}(x, p)", product(MATRICES, pads))
    runs = product([(3, 4)], [[1, 2], [-1, 1]], [[0], [1], [-2], [2]])
    agrees(f"{x}, int64[2] p, int64[1] a", f'{node}(x, p, "", a)', runs)


def test_slices_by_any_bounds_steps_and_axes(agrees):
    ends = [[at] for at in (-(2**63), -2, 0, 3, 2**62)]
    runs = product([(0,), (4,)], ends, ends, [[0]], [[-3], [0], [1], [2**62]])
    inputs = "float[n] x, int64[1] a, int64[1] b, int64[1] c, int64[1] d"
    agrees(inputs, "y = Slice(x, a, b, c, d)", runs)
    axes = [list(pair) for pair in permutations(range(-1, 3), 2)]
    inputs = inputs.replace("[1]", "[2]").replace("[n]", "[l, m, n]")
    runs = product(BLOCKS[::2], [[1, -1]], [[9, 0]], axes, [[2, -1]])
    assert len(agrees(inputs, "y = Slice(x, a, b, c, d)", runs).nodes) == 1


@pytest.mark.parametrize(
    "node",
    [
        "Unsqueeze",
        "Squeeze",
        "ReduceSum<keepdims = 0>",
        "ReduceMean",
        "ReduceMax<keepdims = 0>",
        "ReduceLogSumExp",
    ],
)
@pytest.mark.parametrize("shape", ["l, m, n", "2, 0, 3"])
def test_axes_that_are_inputs_take_few_kernels(agrees, node, shape):
    if shape == "2, 0, 3" and node == "Squeeze":
        shape = "1, m, 1"
    axes = [[0, 2], [-1, 0], [1, 2], [-3, 1], [4, 0], [-5, 3]]
    network = agrees(f"float[{shape}] x, int64[2] a", f"y = {node}(x, a)", product(BLOCKS, axes))
    assert len(network.nodes) <= 4


@pytest.mark.parametrize(
    "body",
    [
        "y = EyeLike<k = 1>(x)",
        "y = EyeLike<k = -2, dtype = 7>(x)",
        "y = Trilu<upper = 0>(x)",
        "y = ArgMax<axis = 1>(x)",
        "y = ArgMin<select_last_index = 1, keepdims = 0>(x)",
        "y = Hardmax(x)",
        "y = LogSoftmax<axis = 0>(x)",
        "y = LpNormalization(x)",
        "y = ReduceMean(x)",
        "y = ReduceProd<keepdims = 0>(x)",
        "a, y = Split<axis = 1, num_outputs = 2>(x)",
        "y = Gemm<transA = 1>(x, x)",
    ],
)
def test_matrices_of_any_size(agrees, body):
    agrees("float[m, n] x", body, [[shape] for shape in MATRICES])


@pytest.mark.parametrize(
    ("given", "node", "values"),
    [
        ("int64", "Trilu", [-(2**40), -2, 0, 1, 9]),
        ("int64", "CumSum<reverse = 1, exclusive = 1>", [-2, -1, 0, 1]),
        ("int64[2]", "Tile", [[1, 1], [0, 2], [3, 2]]),
        ("int64[2]", "Reshape", [[-1, 1], [0, -1], [3, 2], [0, 0], [-1, 0], [7, -1]]),
        ("int64[3]", "Expand", [[2, 1, 1], [1, 3, 7], [0, 1, 2]]),
        ("int64[2]", "CenterCropPad", [[2, 5], [4, 1]]),
    ],
)
def test_settings_that_are_inputs(agrees, given, node, values):
    agrees(f"float[m, n] x, {given} s", f"y = {node}(x, s)", product(MATRICES, values))


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("rank", [2, 3])
def test_affine_grids_of_any_size(agrees, rank, corners):
    runs = [[(n, rank, rank + 1), [n, 1, *(2, 3, w)[-rank:]]] for n, w in ((1, 4), (2, 1), (0, 2))]
    body = f"y = AffineGrid<align_corners = {corners}>(t, s)"
    agrees(f"float[n, a, b] t, int64[{rank + 2}] s", body, runs)


@pytest.mark.parametrize("node", ['Einsum<equation = "bij,bjk->bik">', "MatMul"])
def test_products_broadcast_at_run_time(agrees, node):
    runs = [[(a, 2, j), (b, k, 3)] for a, b, j, k in product((1, 2), (0, 1, 2), (0, 1, 4), (0, 4))]
    if "Einsum" in node:  # ONNX Runtime's traps on an empty operand
        runs = [run for run in runs if 0 not in run[1] + run[0]]
    agrees("float[a, b, c] x, float[d, e, f] w", f"y = {node}(x, w)", runs)


def test_heads_that_are_joined_to_an_open_batch_need_no_copy(agrees):
    network = agrees(
        "float[n, m, 3, 4] x",
        """t = Transpose<perm = [0, 2, 1, 3]>(x) m = Shape<start = 1, end = 2>(x)
        s = Concat<axis = 0>(rest, m, depth) q = Reshape(t, s)
        k = Transpose<perm = [0, 2, 1]>(q) y = MatMul(q, k)""",
        [[(n, m, 3, 4)] for n, m in product((1, 2), (1, 5))],
        rest=[-1],
        depth=[4],
    )
    assert len(network.nodes) == 1


def test_a_mask_of_one_row_broadcasts_before_a_reshape_by_the_batch(agrees):
    network = agrees(
        "float[batch, n, 4] x, float[batch, 1, 1] mask",
        """z = Add(x, mask) b = Shape<end = 1>(x) s = Concat<axis = 0>(b, rest)
        y = Reshape(z, s)""",
        [[(3, 5, 4), (rows, 1, 1)] for rows in (1, 3)],
        rest=[-1, 2],
    )
    batch, length, _ = network.inputs[0].shape
    assert network.outputs[0].shape == (batch, 2 * length, 2)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_are_counted_in_rows_of_any_length(agrees, mode):
    random = np.random.default_rng(0)
    agrees(
        "int64[m, n] x",
        f"""y = TfIdfVectorizer<mode = "{mode}", min_gram_length = 1, max_gram_length = 2,
            max_skip_count = 2, ngram_counts = [0, 2], pool_int64s = [1, 2, 0, 1, 2, 2, 1, 0],
            ngram_indexes = [4, 0, 2, 1, 3], weights = [0.5, 2.0, 3.0, 4.0, 5.0]>(x)""",
        [[random.integers(3, size=shape)] for shape in MATRICES],
    )


def test_a_library_computes_the_same_positions(agrees):
    """These indices go below 0, and divide by open sizes."""
    agrees(
        "float[n, 2, h, w] x, int64[8] p",
        """a = Pad<mode = "wrap">(x, p)
        b = AveragePool<kernel_shape = [3, 2], dilations = [2, 1], pads = [2, 1, 2, 0]>(x)
        c, d = MaxPool<kernel_shape = [2, 2], strides = [2, 2], storage_order = 1>(x)""",
        product(IMAGES[2:], [[0, 0, 9, -1, 0, 0, 1, 2]]),
        outputs="a b c d",
        compiles=True,
    )


def test_random_graphs_at_several_sizes():
    assert not [fault for seed in range(8) for fault in open_faults(seed, compiles=False)]


def test_a_part_of_no_length_joins_whatever_its_other_sizes(agrees):
    runs = [[(0, 5), (2, 3)], [(4, 3), (2, 3)], [(1, 2), (2, 3)]]
    agrees("float[m, n] x, float[2, k] z", "y = Concat<axis = 0>(x, z)", runs)


def test_the_fixed_part_of_a_shape_stays_fixed_beside_data(agrees):
    network = agrees(
        "float[n] x, int64[1] rows",
        "s = Concat<axis = 0>(rows, c) y = Reshape(x, s)",
        [[(8,), [2]], [(12,), [-1]], [(12,), [2]]],
        c=np.array([4]),
    )
    assert network.outputs[0].shape[1] == 4

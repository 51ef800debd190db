import numpy as np
import pytest

from tenset.frontend.importer import import_network

SHAPES = [(3, 5, 2), (1, 1, 1), (7, 1, 3), (2, 0, 3)]


def test_nonzero_counts_nan_and_not_negative_zero(agrees, random):
    agrees(
        "(float[a, b, c] x) => (y) { y = NonZero(x) }",
        [[random.choice(v, s)] for s in SHAPES for v in ([0, -0.0, np.nan, 2], [0], [1])],
    )
    agrees("(int64 x) => (y) { y = NonZero(x) }", [[3], [0]])


def test_nonzero_of_ones_is_a_range(agrees):
    agrees(
        """(float[n] x) => (y) {
            size = Shape(x)  ones = ConstantOfShape<value = int64[1] {1}>(size)  y = NonZero(ones)
        }""",
        [[np.zeros(n)] for n in (5, 1, 0)],
    )


def test_a_selection_from_constants_leaves_a_network_fixed(parse_onnx):
    text = "(float[4] x) => (y) { i = NonZero(mask)  y = Gather(x, i) }"
    network = import_network(parse_onnx(text, mask=[0, 1, 1, 0]), "model.onnx")
    assert network.is_fixed and network.outputs[0].shape == (1, 2)


@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = -2>"])
def test_compress_takes_a_condition_of_any_length(agrees, random, axis):
    agrees(
        f"(int32[a, b, c] x, bool[k] keep) => (y) {{ y = Compress{axis}(x, keep) }}",
        [(random.integers(0, 99, s), random.random(k) < 0.7) for s in SHAPES for k in (3, 0, 40)],
    )


@pytest.mark.parametrize("axis", ["", ", axis = 0", ", axis = 1"])
@pytest.mark.parametrize(("dtype", "is_sorted"), [("float", 0), ("int64", 1), ("int8", 1)])
def test_unique_gives_places_and_counts(agrees, random, axis, dtype, is_sorted):
    agrees(
        f"""({dtype}[a, b, c] x) => (y, firsts, inverse, counts) {{
            y, firsts, inverse, counts = Unique<sorted = {is_sorted}{axis}>(x)
        }}""",
        [[random.integers(-1, 2, s)] for s in [(37, 2, 1), (1, 1, 1), (2, 19, 1)]],
    )


def test_unique_takes_nans_as_one_value_and_takes_nothing(run_onnx):
    run = run_onnx("(float[n] x) => (y, counts) { y, firsts, inverse, counts = Unique(x) }")
    values, counts = run([np.nan, 1, -0.0, np.nan, 0, np.inf])
    np.testing.assert_array_equal(values, [0, 1, np.inf, np.nan])
    assert counts.tolist() == [2, 1, 1, 2]
    assert [each.shape for each in run([])] == [(0,), (0,)]

import numpy as np
import pytest

from tenset.frontend.interpret import Refused

REDUCTIONS = ["none", "add", "mul", "max", "min"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["float", "int8", "uint64"])
def test_scatter_nd_combines_repeated_indices(agrees, random, reduction, dtype):
    agrees(
        f"""({dtype}[n, m, w] x, int64[k, 2] i, {dtype}[k, w] u) => (y) {{
            y = ScatterND<reduction = "{reduction}">(x, i, u)
        }}""",
        [
            (
                random.integers(0, 100, (n, m, w)),
                random.integers((-n, -m), (n, m), (k, 2)),
                random.integers(0, 100, (k, w)),
            )
            for n, m, w, k in [(2, 3, 5, 11), (1, 1, 1, 1), (3, 2, 1, 0), (2, 2, 0, 3)]
        ],
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_scatter_elements_takes_smaller_indices(agrees, random, reduction, axis):
    shapes = [((3, 4, 5), (2, 3, 4)), ((1, 1, 1), (1, 1, 1)), ((2, 2, 2), (2, 0, 2))]
    agrees(
        f"""(double[a, b, c] x, int32[d, e, f] i, double[d, e, f] u) => (y) {{
            y = ScatterElements<axis = {axis}, reduction = "{reduction}">(x, i, u)
        }}""",
        [
            (random.normal(size=x), random.integers(-x[axis], x[axis], i), random.normal(size=i))
            for x, i in shapes
        ],
    )


def test_an_index_that_is_expanded_moves_whole_rows(agrees, random):
    agrees(
        """(float[n, 3, 2] x, int64[k, 1, 1] i, float[k, 3, 2] u) => (y) {
            wide = Expand(i, row)  y = ScatterElements(x, wide, u)
        }""",
        [
            (random.normal(size=(5, 3, 2)), np.reshape(i, (-1, 1, 1)), np.ones((len(i), 3, 2)))
            for i in ([4, 0], [2], [])
        ],
        row=[1, 3, 2],
    )


def test_constant_indices_fit_open_sizes(agrees, random):
    agrees(
        "(float[n, m] x, float[2, m] u) => (y) { y = ScatterND(x, i, u) }",
        [(random.normal(size=(n, m)), random.normal(size=(2, m))) for n, m in [(3, 2), (2, 1)]],
        i=[[-1], [0]],
    )


@pytest.mark.parametrize("operator", ["ScatterND", "ScatterElements"])
@pytest.mark.parametrize(("rows", "index"), [(3, 3), (3, -4), (3, -(2**63)), (0, 0)])
def test_an_index_out_of_range_names_its_input(run_onnx, operator, rows, index):
    run = run_onnx(
        f"(float[n, 1] x, int64[k, 1] ids, float[k, 1] u) => (y) {{ y = {operator}(x, ids, u) }}"
    )
    with pytest.raises(Refused, match="input 'ids' is out of range"):
        run(np.zeros((rows, 1)), [[index]], [[1]])


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter_writes_each_row_at_its_own_place(agrees, random, mode):
    cases = [(5, 2, [3, 0]), (1, 1, [0]), (4, 0, [1, 4])] + [(5, 3, [4, 11])] * (mode != "linear")
    agrees(
        f"""(float[b, 2, n, 3] x, float[b, 2, k, 3] u, int64[b] at) => (y) {{
            y = TensorScatter<mode = "{mode}">(x, u, at)
        }}""",
        [
            (random.normal(size=(len(at), 2, n, 3)), random.normal(size=(len(at), 2, k, 3)), at)
            for n, k, at in cases
        ],
        opset=24,
    )


def test_max_unpool_puts_values_at_their_indices(agrees, random):
    agrees(
        """(float[n, 2, h, w] x, int64[n, 2, h, w] i) => (y) {
            y = MaxUnpool<kernel_shape = [2, 3], strides = [2, 2], pads = [0, 1, 0, 0]>(x, i)
        }""",
        [
            (random.normal(size=s), random.permutation(4 * np.prod(s))[::4].reshape(s))
            for s in [(2, 2, 3, 2), (1, 2, 1, 1)]
        ],
    )


def test_a_mean_counts_the_data_and_rounds_integers_down(run_onnx):
    run = run_onnx(
        """(int8[n] x, int64[k] i, int8[k] u) => (y) {
            y = ScatterElements<reduction = "mean">(x, i, u)
        }"""
    )
    assert run([120, -3, 7], [0, 1, 0], [127, 0, 126])[0].tolist() == [124, -2, 7]

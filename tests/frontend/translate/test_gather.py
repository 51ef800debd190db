import numpy as np
import pytest

from tenset.frontend.interpret import Refused

SHAPES = [(3, 5), (1, 1), (7, 2), (2, 0)]


def test_gathers_take_any_size_and_negative_indices(agrees, random):
    agrees(
        """(float[n, 4, 3] x, int64[n, k] i) => (a, b, c, d) {
            a = Gather(x, i)  last = Gather(x, ends)  b = Neg(last)
            pairs = Unsqueeze(i, two)  c = GatherND<batch_dims = 1>(x, pairs)
            d = GatherElements<axis = 1>(x, pairs)
        }""",
        [
            (random.normal(size=(n, 4, 3)), random.integers(-min(n, 4), min(n, 4), (n, k)))
            for n, k in SHAPES
        ],
        ends=[-1, 0],
        two=[2],
    )


def test_a_mask_picks_rows_as_exporters_write_it(agrees, random):
    agrees(
        """(float[n, m, 2] x, bool[n, m] mask) => (y) {
            places = NonZero(mask)  rows = Transpose(places)  y = GatherND(x, rows)
        }""",
        [(random.normal(size=(*s, 2)), random.random(s) < p) for s in SHAPES[:3] for p in (0.5, 0)],
    )


def test_one_hot_takes_its_depth_from_the_data(agrees, random):
    agrees(
        "(int64[n, m] i, int64 depth, float[2] v) => (y) { y = OneHot<axis = 1>(i, depth, v) }",
        [(random.integers(-6, 6, shape), shape[0], [2, 5]) for shape in SHAPES],
    )


def test_top_k_takes_any_k(agrees, random):
    agrees(
        "(float[n, m] x, int64[1] k) => (v, i) { v, i = TopK<axis = 0>(x, k) }",
        [(random.integers(0, 4, s), [k]) for s in SHAPES[:3] for k in (1, 0, s[0])],
    )


@pytest.mark.parametrize("time", [0, 1])
def test_sequences_are_reversed_up_to_their_lengths(agrees, random, time):
    agrees(
        f"""(float[n, m, 2] x, int64[b] lengths) => (y) {{
            y = ReverseSequence<time_axis = {time}, batch_axis = {1 - time}>(x, lengths)
        }}""",
        [
            (random.normal(size=(*s, 2)), random.integers(1, s[time] + 1, s[1 - time]))
            for s in SHAPES[:3]
        ],
    )


@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize(("rows", "index"), [(3, 3), (3, -4), (3, 2**32), (0, 0)])
def test_an_index_out_of_range_names_its_input(run_onnx, operator, rows, index):
    run = run_onnx(f"(float[n, 2] x, int64[k, 1] ids) => (y) {{ y = {operator}(x, ids) }}")
    with pytest.raises(Refused, match="input 'ids' is out of range"):
        run(np.zeros((rows, 2)), [[0], [index]])

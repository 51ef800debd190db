import numpy as np

TEXT = "(float[b, n, n] x) => (y) { y = Det(x) }"


def test_determinants_of_any_side(agrees, random):
    agrees(TEXT, [[random.normal(size=(b, n, n))] for b, n in [(3, 7), (1, 1), (2, 2), (0, 3)]])


def test_zero_pivots_and_nans(run_onnx):
    (found,) = run_onnx(TEXT)(
        [[[0, 1], [1, 0]], [[0, 1], [0, 2]], [[1, 2], [2, 4]], [[1, 0], [np.nan, 1]]]
    )
    np.testing.assert_array_equal(found, [-1, 0, 0, np.nan])

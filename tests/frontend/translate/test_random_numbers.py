import numpy as np
import pytest
from scipy import stats

from tenset.frontend.interpret import Refused

SIDE = 256
NOISE = 4.5 / SIDE  # the most that a mean of SIDE**2 unit deviations should be


@pytest.mark.parametrize("dtype", ["float", "double"])
@pytest.mark.parametrize(
    ("node", "distribution"),
    [
        ("RandomUniformLike<low = -1.0, high = 3.0>", stats.uniform(-1, 4)),
        ("RandomNormalLike<mean = 2.0, scale = 0.5>", stats.norm(2, 0.5)),
    ],
)
def test_numbers_have_their_distribution_and_are_independent(run_onnx, dtype, node, distribution):
    run = run_onnx(f"({dtype}[n, m] x) => (a, b) {{ a = {node}(x)  b = {node}(x) }}")
    x = np.zeros((SIDE, SIDE))
    (a, b), (later, _) = run(x), run(x, seed=1)
    assert stats.kstest(a.ravel(), distribution.cdf).pvalue > 1e-3
    assert abs(a.mean() - distribution.mean()) < NOISE * distribution.std()
    assert abs(a.std() / distribution.std() - 1) < NOISE
    neighbours = [np.roll(a, step) for step in (1, 2, 16, SIDE, SIDE**2 // 2)]
    for other in (b, later, *neighbours):
        pairs = (distribution.cdf(each).ravel() for each in (a, other))
        assert stats.chisquare(np.histogram2d(*pairs, 16)[0].ravel()).pvalue > 1e-4
    assert run(np.zeros((0, 3)))[0].shape == (0, 3)


def test_a_node_with_a_seed_ignores_the_librarys_and_is_not_folded(run_onnx):
    run = run_onnx(
        """(float x) => (own, plain) {
            own = RandomNormal<shape = [5], seed = 0.5>()  plain = RandomUniformLike(w)
        }""",
        w=(5,),
    )
    first, second = run(0), run(0, seed=1)
    assert (first[0] == second[0]).all() and (first[1] != second[1]).all()


def test_bernoulli_is_one_as_often_as_asked(run_onnx):
    run = run_onnx("(float[n, 3] p) => (y) { y = Bernoulli<dtype = 7>(p) }")
    (ones,) = run(np.tile([0, 0.2, 1], (SIDE**2, 1)))
    assert ones.dtype == np.int64
    assert ones.mean(0).tolist() == [0, pytest.approx(0.2, abs=NOISE / 2), 1]


def test_multinomial_draws_by_the_softmax(run_onnx):
    run = run_onnx(f"(float[2, 4] x) => (y) {{ y = Multinomial<sample_size = {SIDE**2}>(x) }}")
    (drawn,) = run([np.log([1, 2, 3, 4]) + 500, [-np.inf, 0, 0, np.nan]])
    shares = [np.bincount(row, minlength=4) / SIDE**2 for row in drawn]
    np.testing.assert_allclose(shares, [[0.1, 0.2, 0.3, 0.4], [0, 0.5, 0.5, 0]], 10 * NOISE / 4)


def test_dropout_drops_only_in_training(run_onnx):
    run = run_onnx("(float[n] x, float r, bool on) => (y, kept) { y, kept = Dropout(x, r, on) }")
    x = np.arange(SIDE**2, dtype=np.float32)
    y, kept = run(x, 0.75, True)
    assert kept.mean() == pytest.approx(0.25, abs=NOISE / 2) and (y == 4 * x * kept).all()
    y, kept = run(x, 0.75, False)
    assert kept.all() and (y == x).all()
    with pytest.raises(Refused, match="input 'r' is out of range"):
        run(x, 1, True)

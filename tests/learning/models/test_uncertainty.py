import numpy as np
import pytest

from tenset.learning.models.metrics import ScoredTask, top_k_score
from tenset.learning.models.uncertainty import interval, noise_of, perfectly_scored


def tasks(count):
    """Every other one's first pick takes twice the best time."""
    return {
        f"t{at}": ScoredTask(np.array([at % 2, 0.5]), np.array([2.0, 1])) for at in range(count)
    }


def test_an_interval_holds_the_score_and_narrows_with_the_root_of_the_tasks():
    widths = []
    for scored in (tasks(40), tasks(640)):
        low, high = interval([dict.fromkeys(scored, 1)], scored, 1)
        assert low < 2 / 3 < high and interval([dict.fromkeys(scored, 1)], scored, 5) == (1, 1)
        widths.append(high - low)
    assert widths[0] / widths[1] == pytest.approx(4, rel=0.2)


def test_networks_of_one_task_each_have_a_mean():
    assert interval([{"t0": 1}, {"t1": 3}], tasks(2), 1) == (0.5, 1)


def test_noise_is_that_of_one_measurement_and_needs_enough_pairs():
    pairs = np.exp(np.random.default_rng(0).normal(0, 0.1, (4000, 2))).tolist()
    assert noise_of(pairs).std() == pytest.approx(0.1, rel=0.05)
    assert not len(noise_of([*pairs[:9], [1.0, np.inf]]))


def test_the_ceiling_is_lower_where_programs_are_closer_than_the_noise():
    def ceiling(latency_seconds):
        scored = {f"t{at}": ScoredTask(np.zeros(2), np.array(latency_seconds)) for at in range(50)}
        draws = perfectly_scored(scored, np.log([1.1]))
        return np.mean([top_k_score([(1, task) for task in draw.values()], 1) for draw in draws])

    assert ceiling([1.0, 2.0]) == ceiling([1.0, np.inf]) == 1
    assert ceiling([1.0, 1.0]) == pytest.approx((3 / 1.1 + 1.1) / (2 / 1.1 + 2.2), abs=0.01)

import json
import math
import pickle
import random
import statistics

import numpy as np
import pytest

from tenset.templates.knobs import AllOrders, Annotations, Listed, Splits, splits_of
from tenset.templates.space import ConfigSpace
from tenset.templates.table import TUNERS
from tenset.templates.tuners import Described

BOWL = ConfigSpace({name: Listed(range(12)) for name in "abcde"})


def bowl(number):
    """Seconds, least at 7 for every knob. One config in twelve fails."""
    digits = BOWL.digits(number)
    return math.inf if digits[0] == 3 else 1 + sum((digit - 7) ** 2 for digit in digits) / 10


def featureless(numbers):
    return Described(np.zeros((len(numbers), 1), np.float32), np.zeros(len(numbers), np.float32))


def spend(tuner, trials, latency=bowl):
    order = []
    while batch := tuner.propose(min(trials - len(order), 16), featureless):
        order += batch
        for number in batch:
            tuner.observe(number, latency(number))
    return order


@pytest.mark.parametrize(
    ("policy", "options", "lengths"),
    [
        ("factors", {}, [1, 2, 3, 4, 6, 12]),
        ("power2", {}, [1, 2, 4, 8]),
        ("power2", {"no_tail": True}, [1, 2, 4]),
        ("verbose", {"max_factor": 8}, [1, 2, 3, 4, 6, 8]),
    ],
)
def test_split_policies(policy, options, lengths):
    options = {"max_factor": math.inf, "no_tail": False} | options
    assert list(splits_of(12, 2, policy, **options)) == [(-1, length) for length in lengths]


@pytest.mark.parametrize(
    ("knob", "size"),
    [
        (Splits(list(splits_of(512, 4, "factors", 512, False))), 220),
        (AllOrders(4), 24),
        (Annotations(3, "try_unroll"), 8),
        (Annotations(3, "try_vec"), 4),
        (Annotations(3, "try_unroll_vec"), 20),
        (Listed([None, "a", (1, 2), 2.5]), 4),
    ],
)
def test_each_option_is_found_again_from_a_log(knob, size):
    logged = [json.loads(json.dumps(knob.value(at))) for at in range(knob.size)]
    assert [*map(knob.position, logged)] == list(range(size))
    for foreign in ([], [[]], [0, 0, 0, 0], ["vec"] * 3, [{}, {}, {}], "x", 10**30):
        assert knob.position(foreign) is None


def test_a_vast_space_is_indexed_and_searched_without_being_listed():
    space = ConfigSpace({"order": AllOrders(13), "n": Listed(range(10**6))})
    assert space.size > 10**15
    for number in random.Random(0).sample(range(space.size), 50):
        assert space.find(json.loads(json.dumps(space.logged(number)))) == number
    for make in TUNERS.values():
        assert len(set(spend(make(space, 0), 20, lambda number: 1 + number % 7))) == 20


@pytest.mark.parametrize("kind", TUNERS)
def test_a_small_space_is_measured_once_and_whole(kind):
    space = ConfigSpace({"a": Listed(range(11)), "b": Listed([0]), "c": Listed(range(10))})
    order = spend(TUNERS[kind](space, 0), 1000, lambda number: number % 5 or math.inf)
    assert sorted(order) == list(range(110))


@pytest.mark.parametrize("kind", TUNERS)
def test_a_pickled_tuner_goes_on_as_the_original_does(kind):
    tuner = TUNERS[kind](BOWL, 0)
    first = spend(tuner, 40)
    copy = pickle.loads(pickle.dumps(tuner))
    later = spend(copy, 70)
    assert later == spend(tuner, 70) and len({*first, *later}) == 110


@pytest.mark.parametrize(("kind", "trials"), [("xgb", 100), ("xgb-reg", 100), ("ga", 400)])
def test_tuners_that_learn_beat_400_random_trials(kind, trials):
    def reached(kind, trials):
        orders = (spend(TUNERS[kind](BOWL, seed), trials) for seed in range(3))
        return statistics.median(min(map(bowl, order)) for order in orders)

    assert reached(kind, trials) < reached("random", 400)


def test_xgb_starts_from_another_tasks_trials():
    def described(numbers):
        return featureless(numbers)._replace(features=np.float32([*map(BOWL.digits, numbers)]))

    tuner, earlier = TUNERS["xgb"](BOWL, 0), random.Random(0).sample(range(BOWL.size), 300)
    tuner.learn(described(earlier), np.array([*map(bowl, earlier)]))
    first = statistics.median(map(bowl, tuner.propose(8, described)))
    assert first < np.percentile([*map(bowl, earlier)], 5)

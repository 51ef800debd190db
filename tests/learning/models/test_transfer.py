"""Models on top of the analytical estimate: what they start from, and what they carry over."""

from pathlib import Path

import numpy as np
import pytest

import tenset
from tenset.learning.dataset.programs import Examples, Programs, Source, joined, labels_of
from tenset.learning.features.estimate.reading import column, log_speeds
from tenset.learning.features.names import FEATURE_NAMES
from tenset.learning.models import trees
from tenset.learning.models.cost_model import Settings
from tenset.learning.models.metrics import metrics_of
from tenset.learning.models.table import load_model, new_model
from tenset.program.machine import machine_of
from tenset.program.target import parse_target
from tenset.search.space import Space
from tenset.tuning.task_search import TaskSearch, programs_for
from tests.models_for_tests import main_task

SAMPLES = Path(__file__).parent / "samples"
MACHINE = machine_of(parse_target("llvm -mcpu=znver3"), 2)


def sampled(task, machine=MACHINE, count=120):
    space = Space(task, machine, 0)
    return programs_for(task, machine, [space.sample().program for _ in range(count)])


TASKS = [main_task(f"float[{n},64] x", "y = MatMul(x, w)", w=(64, 96)) for n in (48, 72, 96, 120)]
OURS = joined([sampled(task) for task in TASKS])
GROUPS = np.arange(4).repeat(120)
PREFETCHES = column(OURS.features, "statement0.prefetches") > 0.5
THEIRS = OURS.with_features(OURS.features.copy())
THEIRS.features[:, FEATURE_NAMES.index("physics.stock_tvm")] = 1


@pytest.fixture(autouse=True)
def few_trees(monkeypatch):
    monkeypatch.setattr(trees, "FIT", trees.FIT._replace(rounds=60))


def examples(programs, prefetch_factor):
    """Of a machine on which the estimate is right, but for what a prefetch does."""
    seconds = np.exp(-log_speeds(programs.features)) * np.where(PREFETCHES, prefetch_factor, 1)
    return Examples(programs, labels_of(seconds, GROUPS), GROUPS)


def fitted(kind, *parts, **settings):
    model = new_model(kind, 0, Settings(**settings))
    groups = np.concatenate([each.groups + 4 * at for at, each in enumerate(parts)])
    labels = np.concatenate([each.labels for each in parts])
    model.fit(Examples(joined([each.programs for each in parts]), labels, groups))
    return model


def learnt_factor(model, programs):
    """By which it holds that a prefetch changes the time."""
    residuals = (np.log(model.predict(programs)) - log_speeds(programs.features)).reshape(4, -1)
    residuals = (residuals - residuals.mean(axis=1, keepdims=True)).ravel()
    return np.exp(residuals[~PREFETCHES].mean() - residuals[PREFETCHES].mean())


@pytest.mark.parametrize("kind", ["xgb", "lgbm", "mlp", "tlp"])
def test_until_it_has_learnt_a_model_is_the_analytical_one(kind):
    scores = new_model("analytical").predict(OURS)
    assert np.ptp(scores) > 0.2 and np.array_equal(new_model(kind).predict(OURS), scores)


@pytest.mark.parametrize("kind", ["xgb", "lgbm"])
def test_trees_learn_what_the_estimate_lacks_and_give_the_labels_scale(kind):
    data = examples(OURS, 1.5)
    model = fitted(kind, data)
    assert learnt_factor(model, OURS) == pytest.approx(1.5, rel=0.1)
    assert metrics_of(model.predict(OURS), data.labels, GROUPS).rmse < 0.06


def test_another_compilers_records_count_in_part_and_never_against_our_own():
    theirs, ours = examples(THEIRS, 2), examples(OURS, 0.7)
    foreign, both = fitted("xgb", theirs), fitted("xgb", theirs, ours)
    assert learnt_factor(foreign, THEIRS) == pytest.approx(2, rel=0.15)
    assert 1.005 < learnt_factor(foreign, OURS) < 1.3
    assert learnt_factor(both, OURS) == pytest.approx(0.7, rel=0.1)
    assert learnt_factor(both, THEIRS) > 1.6


@pytest.mark.parametrize("kind", ["xgb", "lgbm"])
def test_another_compilers_records_never_make_a_cost_a_gain(kind):
    at = FEATURE_NAMES.index("physics.l3")
    is_high = np.arange(len(OURS)) % 2 == 1

    def with_cost(programs, amount):
        features = programs.features.copy()
        features[:, at] = amount
        return programs.with_features(features)

    def learnt_speedup(factor):
        seconds = np.exp(-log_speeds(THEIRS.features)) * np.where(is_high, factor, 1)
        theirs = Examples(with_cost(THEIRS, is_high), labels_of(seconds, GROUPS), GROUPS)
        model = fitted(kind, theirs)
        return model.predict(with_cost(OURS, 1)) / model.predict(with_cost(OURS, 0))

    assert learnt_speedup(2).max() <= 1 and learnt_speedup(0.5).max() <= 1


def test_a_search_knows_that_a_small_networks_weights_stay_in_a_cache():
    task, model = main_task("float[1,256] x", "y = MatMul(x, w)", w=(256, 256)), new_model("xgb")
    cold, warm = (TaskSearch(0, task, MACHINE, model, 0, (), x) for x in (1 << 30, 1 << 18))
    programs = [cold.space.sample().program for _ in range(20)]
    assert (warm.score(programs) != cold.score(programs)).all()
    assert (cold.score(programs) == TaskSearch(0, task, MACHINE, model, 0).score(programs)).all()


def test_a_model_knows_how_other_programs_differ_from_its_own(tmp_path):
    fitted("xgb", examples(OURS, 1)).save(tmp_path / "x.pkl")
    experience = load_model(tmp_path / "x.pkl").experience
    wide = sampled(TASKS[0], machine_of(parse_target("llvm -mcpu=znver4"), 2), 20)
    softmax = sampled(main_task("float[500,3000] x", "y = Softmax(x)"), count=20)
    assert experience.gap(sampled(TASKS[1], count=20)) == ""
    assert "8 lanes, and these have 16" in experience.gap(wide)
    assert "other kinds" in experience.gap(softmax)
    foreign = fitted("xgb", examples(THEIRS, 1))
    assert "Ansor's programs" in foreign.experience.gap(OURS)
    foreign.observe(OURS, 1 / examples(OURS, 1).labels, GROUPS)
    foreign.update(in_full=True)
    assert foreign.experience.gap(OURS) == ""


def test_tlp_learns_from_the_steps_and_numpy_scores_as_pytorch_does(tmp_path):
    import torch

    from tenset.learning.models.tlp_network import Sentences
    from tenset.learning.models.tlp_training import Network

    blind = Programs(np.zeros_like(OURS.features), lambda: OURS.sources)
    data = examples(blind, 2)
    fitted("tlp", data, epochs=8).save(tmp_path / "tlp.pkl")
    model = load_model(tmp_path / "tlp.pkl")
    scores = model.predict(blind)
    assert np.quantile(scores[~PREFETCHES], 0.1) > np.quantile(scores[PREFETCHES], 0.9)
    network = Network().eval()
    network.load_state_dict({name: torch.tensor(each) for name, each in model._weights.items()})
    given = map(torch.tensor, Sentences(OURS.steps).padded(np.arange(len(OURS))))
    np.testing.assert_allclose(model._scores(OURS), network(*given).detach(), rtol=1e-3, atol=1e-3)
    odd = [[], [["SP", 1, 0, 10**30, [1] * 50, 1]] * 500, [["Split", ["l0"], [], ["l1"], None]]]
    programs = Programs(blind.features[:3], lambda: [Source(each, None, MACHINE) for each in odd])
    together = model.predict(programs)
    assert np.isfinite(together).all()
    np.testing.assert_allclose(model.predict(programs.take(np.array([2]))), together[2], atol=1e-3)


@pytest.mark.parametrize("kind", ["xgb", "lgbm", "mlp", "tlp"])
def test_version_2_gives_the_scores_that_it_gave(kind):
    records = tenset.load_records(SAMPLES.parents[2] / "released" / "samples" / "mixed.json")
    scores = tenset.CostModel.load(SAMPLES / f"{kind}-v2.pkl").predict(records)
    np.testing.assert_allclose(scores, np.load(SAMPLES / "v2.npz")[kind], rtol=2e-3, atol=2e-3)

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.learning.dataset import programs
from tenset.learning.dataset.programs import Examples
from tenset.learning.features.lists import PER_STORE
from tenset.learning.models import trees, xgb
from tenset.learning.models.metrics import ScoredTask, metrics_of, top_k_score
from tenset.learning.models.table import load_model, new_model

FEATURES = np.random.default_rng(1).random((600, 6), np.float32)
Programs = partial(programs.Programs, feature_list=PER_STORE)  # which has no analytical estimate
PROGRAMS, GROUPS = Programs(FEATURES), np.arange(600) % 3


def update(model, column, count=600):
    model.observe(Programs(FEATURES[:count]), 1 / FEATURES[:count, column], GROUPS[:count])
    model.update()


def agreement(model, column):
    return np.corrcoef(model.predict(PROGRAMS), FEATURES[:, column])[0, 1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = new_model("xgb", 0)
    model.fit(Examples(PROGRAMS, FEATURES[:, 0], GROUPS))
    path = tmp_path_factory.mktemp("model") / "xgb.pkl"
    model.save(path)
    return path


def test_neither_threads_nor_unused_last_features_change_the_model(monkeypatch):
    generator = np.random.default_rng(0)
    features = generator.random((12_000, 8), np.float32)
    labels = features[:, 0] * generator.random(12_000, np.float32) ** 9
    monkeypatch.setattr(trees, "FIT", trees.FIT._replace(rounds=12))
    models, settings_for = set(), xgb.XgbModel._settings_for
    for threads in (1, 2, 3):
        monkeypatch.setattr(
            xgb.XgbModel, "_settings_for", lambda *a, n=threads: settings_for(*a) | {"nthread": n}
        )
        model = new_model("xgb")
        programs = Programs(np.pad(features, ((0, 0), (0, threads - 1))))
        model.fit(Examples(programs, labels, np.zeros(12_000, int)))
        models.add(tuple(model.parts()))
    assert len(models) == 1


def test_an_update_adapts_the_loaded_model_and_replaces_the_last_update(saved):
    model, fresh = load_model(saved), load_model(saved)
    assert agreement(model, 0) > 0.98
    update(model, 1)
    assert agreement(model, 1) > 0.8
    fresh.observe(PROGRAMS, 1 / FEATURES[:, 1], GROUPS)
    for each in (model, fresh):
        update(each, 2)
    np.testing.assert_array_equal(model.predict(PROGRAMS), fresh.predict(PROGRAMS))


def test_an_unfitted_model_is_random_until_it_learns():
    model = new_model("xgb", 3)
    update(model, 0, 0)
    np.testing.assert_array_equal(model.predict(PROGRAMS), new_model("random", 3).predict(PROGRAMS))
    update(model, 4, 60)
    assert agreement(model, 4) > 0.8
    assert model.predict(Programs(FEATURES[:0])).shape == (0,)


def test_version_1_scores_a_feature_list_that_has_grown():
    model = load_model(Path(__file__).parent / "samples" / "xgb-v1.pkl")
    assert np.corrcoef(model.predict(programs.Programs(FEATURES)), FEATURES[:, 1])[0, 1] > 0.8
    with pytest.raises(TensetError, match="needs 3 features"):
        model.predict(programs.Programs(FEATURES[:, :2]))


def test_a_damaged_model_is_refused(saved, tmp_path):
    content = bytearray(saved.read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "x.pkl").write_bytes(content)
    with pytest.raises(TensetError, match=r"x\.pkl: is damaged.*tenset train"):
        load_model(tmp_path / "x.pkl")


def test_metrics_follow_their_definitions():
    scores, labels = np.array([0.75, 0.5, 0.25]), np.array([0.5, 1, 0])
    assert metrics_of(scores, labels, np.zeros(3, int)) == pytest.approx(
        (0.125**0.5, 0.25, 2 / 3, 0.5, 0.5, 2.5 / 3, 0.5, 1, 1)
    )
    failed = metrics_of(scores, np.zeros(3), np.zeros(3, int))
    assert failed.mape is failed.peak_score_1 is None


def test_top_k_weighs_tasks_by_their_time():
    tasks = [
        (3, ScoredTask(np.array([2.0, 1]), np.array([2.0, 1]))),
        (1, ScoredTask(np.array([2.0, 1]), np.array([4.0, np.inf]))),
    ]
    assert top_k_score(tasks, 1) == pytest.approx(7 / 10)
    assert top_k_score(tasks, 5) == 1

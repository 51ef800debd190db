from pathlib import Path

import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.models import xgb
from tenset.models.metrics import ScoredTask, metrics_of, top_k_score
from tenset.models.table import load_model, new_model

FEATURES = np.random.default_rng(1).random((600, 6), np.float32)
GROUPS = np.arange(600) % 3


def agreement(model, column):
    return np.corrcoef(model.predict(FEATURES), FEATURES[:, column])[0, 1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = new_model("xgb", 0)
    model.fit(FEATURES, FEATURES[:, 0], GROUPS)
    path = tmp_path_factory.mktemp("model") / "xgb.pkl"
    model.save(path)
    return path


def test_one_seed_gives_one_model(saved, tmp_path):
    for seed in (0, 1):
        model = new_model("xgb", seed)
        model.fit(FEATURES, FEATURES[:, 0], GROUPS)
        model.save(tmp_path / "again.pkl")
        same = np.array_equal(model.predict(FEATURES), load_model(saved).predict(FEATURES))
        assert same == ((tmp_path / "again.pkl").read_bytes() == saved.read_bytes()) == (seed == 0)


def test_neither_threads_nor_unused_last_features_change_the_model(monkeypatch):
    generator = np.random.default_rng(0)
    features = generator.random((12_000, 8), np.float32)
    labels = features[:, 0] * generator.random(12_000, np.float32) ** 9
    monkeypatch.setattr(xgb, "_FIT_ROUNDS", 12)
    models = set()
    for threads in (1, 2, 3):
        monkeypatch.setitem(xgb._FIT_SETTINGS, "nthread", threads)
        model = new_model("xgb")
        model.fit(np.pad(features, ((0, 0), (0, threads - 1))), labels, np.zeros(12_000, int))
        models.update(model.parts())
    assert len(models) == 1


def test_an_update_adapts_the_loaded_model_and_replaces_the_last_update(saved):
    model, fresh = load_model(saved), load_model(saved)
    assert agreement(model, 0) > 0.98
    model.update(FEATURES, FEATURES[:, 1], GROUPS)
    assert agreement(model, 1) > 0.8
    for each in (model, fresh):
        each.update(FEATURES, FEATURES[:, 2], GROUPS)
    np.testing.assert_array_equal(model.predict(FEATURES), fresh.predict(FEATURES))


def test_an_unfitted_model_is_random_until_it_learns():
    model = new_model("xgb", 3)
    model.update(FEATURES[:0], FEATURES[:0, 0], GROUPS[:0])
    np.testing.assert_array_equal(model.predict(FEATURES), new_model("random", 3).predict(FEATURES))
    model.update(FEATURES[:60], FEATURES[:60, 4], GROUPS[:60])
    assert agreement(model, 4) > 0.8
    assert model.predict(FEATURES[:0]).shape == (0,)


def test_version_1_scores_a_feature_list_that_has_grown():
    model = load_model(Path(__file__).parent / "samples" / "xgb-v1.pkl")
    assert agreement(model, 1) > 0.8
    with pytest.raises(TensetError, match="needs 3 features"):
        model.predict(FEATURES[:, :2])


def test_a_damaged_model_is_refused(saved, tmp_path):
    content = bytearray(saved.read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "x.pkl").write_bytes(content)
    with pytest.raises(TensetError, match=r"x\.pkl: is damaged.*tenset train"):
        load_model(tmp_path / "x.pkl")


def test_metrics_follow_their_definitions():
    scores, labels = np.array([0.75, 0.5, 0.25]), np.array([0.5, 1, 0])
    assert metrics_of(scores, labels, np.zeros(3, int)) == pytest.approx(
        (0.125**0.5, 0.25, 2 / 3, 0.5, 0.5, 2.5 / 3)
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

"""What every kind of model must do."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.learning.dataset.programs import Examples, Programs, labels_of
from tenset.learning.features.lists import FEATURE_LISTS, PER_STORE, FeatureList
from tenset.learning.models import trees
from tenset.learning.models.cost_model import Settings
from tenset.learning.models.importance import importance_of
from tenset.learning.models.table import load_model, new_model

TESTS = Path(__file__).parents[2]
SMALL = FeatureList("small", "made-up programs", tuple("abcdefg"), 1, 3, 2)
FEATURES = np.random.default_rng(1).random((480, 7), np.float32)
FEATURES[::2, 5:] = 0  # two statements only
PROGRAMS, GROUPS = Programs(FEATURES, feature_list=SMALL), np.arange(480) % 12
KINDS = {
    "xgb": Settings(),
    "xgb ranking": Settings(objective="rank"),
    "lgbm": Settings(),
    "lgbm ranking": Settings(objective="rank"),
    "mlp": Settings(epochs=10),
    "mlp with norm and sigmoid": Settings(epochs=10, batch_norm=True, sigmoid=True),
}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setitem(FEATURE_LISTS, SMALL.name, SMALL)
    monkeypatch.setattr(trees, "FIT", trees.FIT._replace(rounds=60))


def latencies(column):
    return 1 / (0.05 + FEATURES[:, column])


def fitted(kind, seed=0):
    model = new_model(kind.split()[0], seed, KINDS[kind])
    model.fit(Examples(PROGRAMS, labels_of(latencies(1), GROUPS), GROUPS))
    return model


def agreement(model, column):
    return np.corrcoef(model.predict(PROGRAMS), FEATURES[:, column])[0, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_and_one_seed_gives_one_file(kind, tmp_path):
    models = [fitted(kind, seed) for seed in (0, 0, 1)]
    for number, model in enumerate(models):
        model.save(tmp_path / f"{number}.pkl")
    assert (tmp_path / "0.pkl").read_bytes() == (tmp_path / "1.pkl").read_bytes()
    scores, loaded = models[0].predict(PROGRAMS), load_model(tmp_path / "0.pkl")
    assert not np.array_equal(scores, models[2].predict(PROGRAMS))
    assert agreement(loaded, 1) > 0.8
    assert scores.dtype == np.float32 and abs(scores.mean() - 0.5) < 0.3
    np.testing.assert_array_equal(loaded.predict(PROGRAMS), scores)
    # A score does not depend on the programs that are scored with it.
    np.testing.assert_allclose(loaded.predict(PROGRAMS.take(np.array([7]))), scores[7], atol=1e-5)
    assert next(iter(importance_of(loaded, [PROGRAMS]))) == "b"
    with pytest.raises(TensetError, match=r"0\.pkl: has learnt from made-up.*MetaSchedule"):
        loaded.predict(Programs(FEATURES, feature_list=PER_STORE))


@pytest.mark.parametrize("kind", ["xgb", "lgbm ranking", "mlp"])
def test_it_adapts_to_another_machine_unless_it_is_frozen(kind, tmp_path):
    model = fitted(kind)
    before = model.predict(PROGRAMS)
    for model.is_frozen in (True, False):
        model.observe(PROGRAMS, latencies(2), GROUPS)
        model.update(in_full=True)
        assert np.array_equal(model.predict(PROGRAMS), before) == model.is_frozen
    model.save(tmp_path / "adapted.pkl")
    assert agreement(load_model(tmp_path / "adapted.pkl"), 2) > 0.7


@pytest.mark.parametrize("kind", KINDS)
def test_it_takes_one_record_and_then_only_failures(kind):
    model = new_model(kind.split()[0], 0, KINDS[kind])
    for rows, seconds in ((np.arange(1), 1.0), (np.arange(1, 4), np.inf)):
        model.observe(PROGRAMS.take(rows), np.full(len(rows), seconds), [seconds] * len(rows))
        model.update()
        assert np.isfinite(model.predict(PROGRAMS)).all()
    model.fit(Examples(PROGRAMS.take(np.arange(1)), np.ones(1, np.float32), GROUPS[:1]))
    assert np.isfinite(model.predict(PROGRAMS)).all()


def test_the_mlp_trains_in_full_only_when_over_a_fifth_is_new(monkeypatch):
    from tenset.learning.models import mlp_training

    model, train, calls = fitted("mlp"), mlp_training.train, []

    def spy(examples, inputs, start, settings, *rest):
        calls.append((len(examples.labels), settings.epochs))
        return train(examples, inputs, start, settings, *rest)

    monkeypatch.setattr(mlp_training, "train", spy)
    for count in (100, 20, 1, 30):
        model.observe(PROGRAMS.take(np.arange(count)), latencies(1)[:count], GROUPS[:count])
        model.update()
    assert calls == [(100, 5), (20, 5), (121, 10), (30, 5)]


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("sigmoid", [False, True])
def test_numpy_scores_as_pytorch_does(batch_norm, sigmoid, monkeypatch):
    import torch

    from tenset.learning.models.mlp_network import statements_of
    from tenset.learning.models.mlp_training import Network

    monkeypatch.setattr("tenset.learning.models.mlp._BATCH_ROWS", 100)
    monkeypatch.setitem(KINDS, "mlp", Settings(epochs=2, batch_norm=batch_norm, sigmoid=sigmoid))
    model = fitted("mlp")
    rows, owners = statements_of(FEATURES, model._inputs)
    assert np.bincount(owners)[:2].tolist() == [2, 3]
    network = Network(rows.shape[1], model.settings).eval()
    network.load_state_dict({name: torch.tensor(each) for name, each in model._weights.items()})
    expected = network(torch.tensor(rows), torch.tensor(owners)).detach()
    np.testing.assert_allclose(model._scores(PROGRAMS), expected.numpy(), atol=1e-4)


def test_the_loss_weighs_a_tasks_pair_by_its_change_in_ndcg():
    import torch

    from tenset.learning.models.network_training import lambda_rank_loss

    scores, labels = torch.tensor([2.0, 1.0, 9.0]), torch.tensor([0.0, 1.0, 0.5])
    loss = lambda_rank_loss(scores, labels, torch.tensor([0, 0, 1]))
    assert loss.item() == pytest.approx((1 - 1 / np.log2(3)) * np.log1p(np.e))


def test_without_the_extras_an_mlp_scores_and_training_names_the_install_command(tmp_path):
    script = """
import sys
sys.modules["torch"] = sys.modules["lightgbm"] = None
from tenset.cli import main
log, model = sys.argv[1:]
assert main(["train", "--models", "mlp"]) == main(["train", "--models", "lgbm"]) == 1
assert main(["eval-model", "--model-file", model, "--log-file", log]) == 0
"""
    files = [
        TESTS / "records/samples/made-up-v1.json",
        TESTS / "learning/models/samples/mlp-v1.pkl",
    ]
    done = subprocess.run(
        [sys.executable, "-c", script, *files], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "pip install 'tenset[mlp]'" in done.stderr and "'tenset[lgbm]'" in done.stderr

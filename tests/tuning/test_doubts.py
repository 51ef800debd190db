from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tenset.learning.models.table import new_model
from tenset.program.machine import machine_of
from tenset.program.target import parse_target
from tenset.records.tuning_log import Trial
from tenset.tuning.doubts import ranking_warning
from tenset.tuning.task_search import TaskSearch
from tests.models_for_tests import main_task

MACHINE = machine_of(parse_target("llvm -mcpu=znver3"), 2)
OPTIONS = SimpleNamespace(
    updates_model=False, transfer_tune=False, load_model=None, cost_model=None, trials=200
)


def searched(rows, predicted, noise):
    """Its trials take what the estimate says, times some noise."""
    task = main_task(f"float[{rows},64] x", "y = MatMul(x, w)", w=(64, 96))
    search, generator = (
        TaskSearch(0, task, MACHINE, new_model("analytical"), 0),
        np.random.default_rng(rows),
    )
    for each in search.sample(16):
        seconds = np.exp(generator.normal(0, noise)) / each.score
        search.trials.append(Trial(0, each.program, (seconds,), 0, 0, 0, predicted(each.score)))
    return search


@pytest.mark.parametrize(
    ("predicted", "noise", "tasks", "is_bad"),
    [
        (lambda speed: -speed, 0, 4, True),
        (lambda speed: 0.5, 0, 4, True),
        (lambda speed: speed, 0, 4, False),
        (lambda speed: 0.5, 5, 4, False),  # no model could do better
        (lambda speed: -speed, 0, 1, False),  # too little to tell
    ],
)
def test_a_model_is_blamed_only_for_clear_pairs_that_physics_orders(
    predicted, noise, tasks, is_bad, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model, searches = (
        new_model("xgb"),
        [searched(24 * n, predicted, noise) for n in range(1, tasks + 1)],
    )
    model.file = Path("xgb.pkl")
    model.file.touch()
    warning = ranking_warning(model, searches, OPTIONS)
    assert (
        "xgb.pkl ranks the trials badly" in warning and "move xgb.pkl away" in warning
    ) == is_bad

"""Which features a model's ranking rests on. It works on any model, by asking it."""

from collections.abc import Sequence

import numpy as np

from tenset.learning.dataset.programs import Programs, joined
from tenset.learning.models.calibration import centred
from tenset.learning.models.cost_model import CostModel

_MOST_TASKS = 40


def importance_of(model: CostModel, tasks: Sequence[Programs]) -> dict[str, float]:
    """How far scores move within tasks when each task's programs swap one feature, as a share of
    that for all features. Empty for a model that reads none, or whose scores are random."""
    tasks = tasks[:: -(-len(tasks) // _MOST_TASKS)]
    programs, groups = joined(tasks), np.arange(len(tasks)).repeat(list(map(len, tasks)))
    scores = model.predict(programs)
    if not np.array_equal(scores, model.predict(programs)):
        return {}
    swapped = programs.features[np.lexsort((np.random.default_rng(0).random(len(groups)), groups))]
    moves = {}
    for column in np.flatnonzero((swapped != programs.features).any(axis=0)):
        features = programs.features.copy()
        features[:, column] = swapped[:, column]
        change = centred(model.predict(programs.with_features(features)) - scores, groups)
        moves[programs.feature_names[column]] = float(np.abs(change).mean())
    total = sum(moves.values())
    return {
        name: moves[name] / total for name in sorted(moves, key=lambda n: -moves[n]) if moves[name]
    }

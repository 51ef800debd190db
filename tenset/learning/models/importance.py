"""Which features a model's ranking rests on. It works on any model, by asking it."""

from collections.abc import Sequence

import numpy as np

from tenset.learning.dataset.programs import Programs, joined
from tenset.learning.dataset.split import slices
from tenset.learning.models.calibration import centred
from tenset.learning.models.cost_model import CostModel

_MOST_TASKS, _BLOCK = 40, 16


def importance_of(model: CostModel, tasks: Sequence[Programs]) -> dict[str, float]:
    """How far scores move within tasks when each task's programs swap one feature, as a share of
    that for all features. Empty for a model that reads none, or whose scores are random."""
    tasks = tasks[:: -(-len(tasks) // _MOST_TASKS)]
    programs, groups = joined(tasks), np.arange(len(tasks)).repeat(list(map(len, tasks)))
    scores = model.predict(programs)
    if not np.array_equal(scores, model.predict(programs)):
        return {}
    swapped = programs.features[np.lexsort((np.random.default_rng(0).random(len(groups)), groups))]

    def move_of(columns: np.ndarray) -> float:
        features = programs.features.copy()
        features[:, columns] = swapped[:, columns]
        change = centred(model.predict(programs.with_features(features)) - scores, groups)
        return float(np.abs(change).mean())

    # A slow model may read few features, as TLP does, so a block without effect is passed over.
    blocks = slices(np.flatnonzero((swapped != programs.features).any(axis=0)), _BLOCK)
    moves = {
        programs.feature_names[column]: move_of(column)
        for block in filter(move_of, blocks)
        for column in block
    }
    total = sum(moves.values())
    return {
        name: moves[name] / total for name in sorted(moves, key=lambda n: -moves[n]) if moves[name]
    }

"""The cost model of a run: which one it starts with, and when that learns from the trials."""

import math
from collections.abc import Callable, Sequence

from tenset.errors import TensetError
from tenset.learning.features.lists import LOOP_NEST
from tenset.learning.models.cost_model import CostModel
from tenset.learning.models.kinds import UNTAUGHT
from tenset.learning.models.table import file_of, load_model_of, new_model, shipped_model_path
from tenset.tuning.options import Options
from tenset.tuning.progress import Progress
from tenset.tuning.task_search import TaskSearch

_UPDATE_GROWTH, _TRANSFER_GROWTH = 1.05, 1.5


def model_for(options: Options, progress: Progress) -> CostModel:
    kind, path, updates = options.model_kind, options.load_model, options.updates_model
    usual = file_of(kind or "xgb")
    if kind and not path and (kind in UNTAUGHT or (updates and not options.transfer_tune)):
        model = new_model(kind, options.seed)
        origin = model.description if kind == "analytical" else f"{kind}, from nothing"
        if kind == "analytical" and options.is_for_gpu:
            origin = "analytical, from each kernel's occupancy and traffic"
    elif kind == "xgb" and not path and not usual.exists():
        if options.is_for_gpu:
            raise TensetError(
                "the shipped model knows no GPU; give --load-model one that learnt from one, "
                "or use plain --cost-model xgb, which learns from the trials"
            )
        model = load_model_of(shipped_model_path(), kind)
        origin = "the shipped model, trained on the shipped records"
    elif not path and not usual.exists():
        raise TensetError(
            f"{usual}: no such file; make it with 'tenset train --models {kind}', "
            "or name one with --load-model"
        )
    else:
        model, origin = load_model_of(path or usual, kind), str(path or usual)
    model.require(LOOP_NEST)
    if updates or options.transfer_tune:
        model.check_trainable()
    progress.note(f"Cost model: {origin}" + "; it learns as it goes" * updates)
    return model


def learner(
    options: Options, searches: Sequence[TaskSearch], progress: Progress
) -> Callable[[int], None] | None:
    """A model that updates does so lightly and often. One that transfers does so in full, from when
    half of the tasks have trials. Each waits until the trials have grown by a share, so that its
    cost stays in step."""
    learnt = 0

    def learn(trials: int) -> None:
        nonlocal learnt
        tried = sum(bool(each.trials) for each in searches)
        in_full = options.transfer_tune and 2 * tried >= len(searches)
        growth = _TRANSFER_GROWTH if in_full else _UPDATE_GROWTH
        if (in_full or options.updates_model) and trials > math.ceil(learnt * growth):
            for each in searches:
                each.show_new_trials()
            searches[0].model.update(in_full)
            learnt = trials
            if in_full:
                progress.note(f"Adapted the cost model to {trials} trials")

    return learn if options.updates_model or options.transfer_tune else None

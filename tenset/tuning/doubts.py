"""Say when the cost model is not to be trusted, and what to do about it."""

from collections.abc import Sequence

import numpy as np

from tenset.learning.dataset.programs import joined
from tenset.learning.features.estimate.reading import log_speeds
from tenset.learning.models.cost_model import CostModel
from tenset.learning.models.kinds import UNTAUGHT
from tenset.learning.models.table import file_of, shipped_model_path
from tenset.search.space import Space
from tenset.tuning.options import Options
from tenset.tuning.task_search import TaskSearch, programs_for

_TASKS, _PROGRAMS = 6, 8  # the heaviest, and of each
_CLEAR = 1.25  # a pair of trials this far apart is not in that order by chance
_LEAST_PAIRS, _LEAST_TASKS = 20, 3
_BAD_SHARE, _BETTER_BY = 0.55, 0.15


def distance_warning(model: CostModel, searches: Sequence[TaskSearch], options: Options) -> str:
    """Before the search; empty if the model has met such programs."""
    if not (model.experience and searches) or model.name in UNTAUGHT or options.eval_only:
        return ""
    samples = []
    for search in sorted(searches, key=lambda x: -x.task.calls * x.task.graph.flops)[:_TASKS]:
        space = Space(search.task, search.machine, 0)  # the search's own would lose its draws
        programs = [space.sample().program for _ in range(_PROGRAMS)]
        samples.append(
            programs_for(search.task, search.machine, programs, search.network_weight_bytes)
        )
    sample = joined(samples)
    fitting = sample.take(np.flatnonzero(sample.features.any(axis=1)))
    if not (gap := len(fitting) and model.experience.gap(fitting)):
        return ""
    return (
        f"{_name(model)} is far from these programs: it has learnt {gap}. {_advice(model, options)}"
    )


def ranking_warning(model: CostModel, searches: Sequence[TaskSearch], options: Options) -> str:
    """After it. A model's favourites are close, so only pairs that clearly differ count, and the
    analytical estimate shows how hard those are."""
    if model.name in UNTAUGHT or options.updates_model or options.transfer_tune:
        return ""
    pairs, shares = 0, []
    for search in searches:
        trials = [x for x in search.trials if x.predicted is not None and not x.error]
        seconds = np.array([trial.latency_seconds for trial in trials])
        if (is_faster := seconds[:, None] * _CLEAR < seconds).any():
            estimates = log_speeds(search.programs_of(trials).features)
            scores = np.array([[trial.predicted for trial in trials], estimates])
            shares.append(
                (np.sign(scores[:, :, None] - scores[:, None])[:, is_faster].mean(1) + 1) / 2
            )
            pairs += is_faster.sum()
    if pairs < _LEAST_PAIRS or len(shares) < _LEAST_TASKS:
        return ""
    own, analytical = np.mean(shares, axis=0)
    if own > _BAD_SHARE or analytical < own + _BETTER_BY:
        return ""
    return (
        f"{_name(model)} ranks the trials badly: it put {own:.0%} of the clear pairs in order, and "
        f"the analytical estimate {analytical:.0%}. {_advice(model, options)}"
    )


def _name(model: CostModel) -> str:
    return "The shipped model" if model.file == shipped_model_path() else f"{model.file}"


def _advice(model: CostModel, options: Options) -> str:
    if not options.trials:
        adapting = "Give it trials and --transfer-tune, so that it adapts"
    elif options.transfer_tune or options.updates_model:
        adapting = "It will adapt to the trials"
    else:
        adapting = "Add --transfer-tune, so that it adapts to the trials"
    if model.file == shipped_model_path():
        return f"{adapting}. 'tenset collect' on that CPU gives records for a model of its own"
    flags = ["--load-model"] * bool(options.load_model)
    flags += ["--cost-model"] * (options.cost_model not in (None, "xgb-no-update"))
    steps = [f"leave out {' and '.join(flags)}"] * bool(flags)
    steps += [f"move {file_of('xgb')} away"] * file_of("xgb").exists()
    return f"{adapting}. For the shipped model, {', and '.join(steps)}"

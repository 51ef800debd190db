"""The tuners by name."""

from collections.abc import Callable
from functools import partial

from tenset.templates.space import ConfigSpace
from tenset.templates.tuners import GeneticTuner, GridTuner, RandomTuner, Tuner
from tenset.templates.xgb_tuner import XgbTuner

TUNERS: dict[str, Callable[[ConfigSpace, int], Tuner]] = {
    "xgb": XgbTuner,
    "xgb-rank": XgbTuner,
    "xgb-reg": partial(XgbTuner, loss="reg"),
    "ga": GeneticTuner,
    "random": RandomTuner,
    "gridsearch": GridTuner,
}

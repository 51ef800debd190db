"""The table of the built-in cost models. It imports none of them, so `--help` may read it."""

import importlib
from types import ModuleType
from typing import NamedTuple

from tenset.errors import TensetError


class BuiltIn(NamedTuple):
    class_name: str  # in the module of the model's name
    flags: tuple[str, ...] = ()  # those of `train` that it heeds
    extra_library: str = ""  # which the extra of the model's name installs


MODELS = {
    "xgb": BuiltIn("XgbModel", ("objective", "use_gpu")),
    "mlp": BuiltIn("MlpModel", ("epochs", "batch_norm", "sigmoid", "use_gpu")),
    "tlp": BuiltIn("TlpModel", ("epochs", "use_gpu")),
    "lgbm": BuiltIn("LgbmModel", ("objective",), "lightgbm"),
    "analytical": BuiltIn("AnalyticalModel"),
    "random": BuiltIn("RandomModel"),
}
UNTAUGHT = ("analytical", "random")  # which need no file, and learn nothing


def models_with(flag: str) -> list[str]:
    return [name for name, model in MODELS.items() if flag in model.flags]


def import_with_extra(module: str, library: str, purpose: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(f"tenset.learning.models.{module}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != library:
            raise
        raise TensetError(
            f"{purpose} needs {library}, which is not installed; run: pip install 'tenset[{extra}]'"
        ) from error

"""Make a neural network fast on a CPU in minutes. docs/python.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from tenset.errors import InstantiationError, TensetError

if TYPE_CHECKING:
    from tenset.api.compile import compile
    from tenset.api.cost_model import CostModel
    from tenset.api.dataset import Dataset, load_dataset
    from tenset.api.logs import Record, load_records, load_tasks, save_records
    from tenset.api.program import Program
    from tenset.api.session import InferenceSession
    from tenset.api.task import Task, register
    from tenset.api.tuning import TunedProgram, tune
    from tenset.runtime.library import load
    from tenset.runtime.session import SessionOptions
    from tenset.templates.template import template
    from tenset.templates.tuner import Tuner, log_to_file, progress_bar

__all__ = [
    "CostModel",
    "Dataset",
    "InferenceSession",
    "InstantiationError",
    "Program",
    "Record",
    "SessionOptions",
    "Task",
    "TensetError",
    "TunedProgram",
    "Tuner",
    "compile",
    "load",
    "load_dataset",
    "load_records",
    "load_tasks",
    "log_to_file",
    "progress_bar",
    "register",
    "save_records",
    "template",
    "tune",
]

_NAMES_BY_MODULE = {
    "api.compile": ("compile",),
    "api.cost_model": ("CostModel",),
    "api.dataset": ("Dataset", "load_dataset"),
    "api.logs": ("Record", "load_records", "load_tasks", "save_records"),
    "api.program": ("Program",),
    "api.session": ("InferenceSession",),
    "api.task": ("Task", "register"),
    "templates.template": ("template",),
    "templates.tuner": ("Tuner", "log_to_file", "progress_bar"),
    "api.tuning": ("TunedProgram", "tune"),
    "runtime.library": ("load",),
    "runtime.session": ("SessionOptions",),
}


def __getattr__(name: str) -> Any:
    """These need NumPy or TVM, which `import tenset` and `tenset --help` must not wait for."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"tenset.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

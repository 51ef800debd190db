"""What a model's file says: where its networks come from, what to run, and what must agree."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.published_models.engines import Engine, Feed

Engines = Mapping[str, Engine]  # by network; all are ours, or all are ONNX Runtime's


@dataclass(frozen=True)
class Agreement:
    is_same: bool
    found: str  # what ours gave, for a reader


@dataclass(frozen=True)
class Case:
    size: str
    run: Callable[[Engines], object]  # what is timed
    check: Callable[[Engines, Engines], Agreement]  # of ours, then ONNX Runtime's
    fixed_feed: Feed | None = None  # to time it against a library fixed at these shapes, too


@dataclass(frozen=True)
class Workload:
    networks: Mapping[str, Callable[[Path], None]]  # each writes its ONNX file to that path
    cases: Callable[[Path, Engines], Iterator[Case]]  # from the folder and ONNX Runtime's engines
    mix_goal: float
    worst_size_goal: float | None = None
    library_size_goal: float | None = None

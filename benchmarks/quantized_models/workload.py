"""What a model's file says: how it is quantized, what to time, and how to score its results."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.published_models.engines import Engine

OURS, ONNX_RUNTIME, OPENVINO = "tenset", "ONNX Runtime", "OpenVINO"
OURS_7_BIT, FLOAT_MODEL = "tenset, 7 bits", "float model"

Quantizer = Callable[[Path, Path], None]  # from the float file, writes the second
Scores = Mapping[str, np.ndarray]  # by measure, one for each example; more is better


@dataclass(frozen=True)
class Case:
    size: str
    prepare: Callable[[Engine], Callable[[], object]]  # gives what is timed
    read_bytes: int | None = None  # of each run, where memory bounds its speed


@dataclass(frozen=True)
class Task:
    """A float model and its use, which all its quantized files share."""

    name: str
    write: Callable[[Path], None]
    cases: Callable[[Path], Iterator[Case]]  # from the quantized file
    results: Callable[[Engine], np.ndarray]
    score: Callable[[np.ndarray, np.ndarray], Scores]  # some results, then the float model's
    is_mix: bool = False  # the goal is for all the cases together


@dataclass(frozen=True)
class Workload:
    task: Task
    quantize: Quantizer
    goal: float = 0.85  # of the faster rival's latency
    rivals: tuple[str, ...] = (ONNX_RUNTIME, OPENVINO)
    quantize_to_7_bits: Quantizer | None = None
    openvino_settings: Mapping[str, object] = field(default_factory=dict)


def cosines(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(rows, axis=-1) * np.linalg.norm(others, axis=-1)
    return (rows * others).sum(axis=-1) / lengths

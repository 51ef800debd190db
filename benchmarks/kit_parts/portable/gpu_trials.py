"""Check and time a task's programs on the GPU as `tune` does, in a process that a fault may end."""

import ctypes
import functools
import json
import math
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tenset.backend.cuda.plan import GpuKernel
from tenset.measure.gpu_requests import (
    FUNCTION,
    GpuFacts,
    Purpose,
    answer_to,
    facts_in,
    request_for,
    seconds_in,
    trial_request,
)
from tenset.runtime.errors import TensetError

from .accuracy import relative_error
from .weights import Arrays, library_weights, seeded_values

FAILED, WRONG, LATE = 4, 5, 7  # as a record numbers its errors
_SAMPLES = 2039  # of an output's elements, whose right values the kit has
_TIMING_SECONDS, _PATIENCE_SECONDS = 0.01, 30


class Outcome(NamedTuple):
    latency_seconds: float = math.inf
    error: int = 0
    cause: str = ""
    seconds: float = 0


def inputs_for(inputs: Sequence[dict], seed: int) -> list[np.ndarray]:
    """Flat ones. Integers may be indices, so they are 0 or 1."""
    arrays = []
    for number, each in enumerate(inputs):
        seeded = {"shape": [each["size"]], "start": 0, "low": -each["scale"], "high": each["scale"]}
        values = seeded_values([seeded], seed + number)
        arrays.append(values if each["dtype"] == "float32" else (values > 0).astype(each["dtype"]))
    return arrays


def sampled(output: np.ndarray) -> np.ndarray:
    return output[np.linspace(0, output.size - 1, min(output.size, _SAMPLES)).astype(int)]


class Trials:
    """One that faults or hangs costs only itself."""

    def __init__(self, helper: Path, kit: Path, seed: int, tolerance: float) -> None:
        self._helper, self._kit, self._seed, self._tolerance = helper, kit, seed, tolerance
        self._pool: Any = None

    def facts(self) -> GpuFacts:
        return self._call(_facts, self._helper)

    def measure(self, task: dict, program: dict, kernel: GpuKernel, flushed_bytes: int) -> Outcome:
        started, fixed = time.monotonic(), (self._helper, self._kit, self._seed, self._tolerance)
        try:
            outcome = self._call(_measured, *fixed, task, program, kernel, flushed_bytes)
        except TensetError as error:
            outcome = Outcome(error=FAILED, cause=str(error))
        except multiprocessing.TimeoutError:
            outcome = Outcome(error=LATE, cause="it hung, or its process ended")
        if outcome.error in (FAILED, LATE):
            self.close()
        return outcome._replace(seconds=time.monotonic() - started)

    def _call(self, function: Any, *arguments: object) -> Any:
        self._pool = self._pool or multiprocessing.get_context("spawn").Pool(1)
        return self._pool.apply_async(function, arguments).get(_PATIENCE_SECONDS)

    def close(self) -> None:
        if self._pool:
            self._pool.terminate()
            self._pool = None


@functools.cache
def _function(helper: Path) -> Any:
    return getattr(ctypes.CDLL(str(helper)), FUNCTION)


def _facts(helper: Path) -> GpuFacts:
    return facts_in(answer_to(_function(helper), request_for(Purpose.DESCRIBE)))


@functools.lru_cache(4)
def _prepared(kit: Path, seed: int, description: str) -> list[np.ndarray]:
    inputs, preparations = json.loads(description)
    prepared = []
    for values, steps in zip(inputs_for(inputs, seed), preparations, strict=True):
        recipe = {"offset": 0, "start": 0, "stop": values.size} | steps
        prepared += [each for _, each in library_weights([recipe], values, Arrays(kit))]
    return prepared


def _measured(
    helper: Path,
    kit: Path,
    seed: int,
    tolerance: float,
    task: dict,
    program: dict,
    kernel: GpuKernel,
    flushed_bytes: int,
) -> Outcome:
    description = json.dumps([task["inputs"], task["preparations"][program["variant"]]])
    output = np.empty(task["output"]["size"], task["output"]["dtype"])
    arrays = [*_prepared(kit, seed, description), output]
    about = kernel, program["sizes"], [each["is_weight"] for each in task["inputs"]]
    seconds_in(answer_to(_function(helper), trial_request(*about), arrays))
    error = relative_error([sampled(output)], [Arrays(kit).get(task["expected"])])
    if error > tolerance or np.isnan(output).any():  # what it did not write is a NaN
        return Outcome(error=WRONG, cause=f"its output is off by {error:.1e}, or has a NaN")
    request = trial_request(*about, _TIMING_SECONDS, flushed_bytes)
    samples = sorted(seconds_in(answer_to(_function(helper), request, arrays)))
    return Outcome(statistics.fmean(samples[: (len(samples) + 1) // 2]))

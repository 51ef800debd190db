"""A whole network for a device to run, and what came of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tenset.backend.executable import Executable
from tenset.runtime.library import Library

if TYPE_CHECKING:
    from tenset.measure.check import Check, Comparison

ON_GPU = "the GPU, with the copies to and from it"

Arrays = Sequence[np.ndarray]
# From outputs, what to call their source, and that source if that can run here. It raises
# TensetError if they are wrong.
Judge = Callable[[Sequence[np.ndarray], str, Executable | Library | None], "Comparison | None"]


@dataclass(frozen=True)
class Runner:
    """A network that a device has made ready."""

    run: Callable[[Arrays], Arrays]  # raises TensetError for inputs that it refuses
    name: str  # for a user
    compiled: Executable | Library | None = None  # if it runs here


@dataclass(frozen=True)
class NetworkJob:
    library: Path | None
    executable: Executable | None  # for the device's `kernel_target`; there is one, or both
    inputs: list[np.ndarray]
    judge: Judge
    check: "Check | None"  # whose peer is timed in turns with it, on a device that can
    seconds: tuple[float, float]  # the least and the most to time it for
    is_profiled: bool = False
    before: Callable[[Runner], None] = lambda _: None  # tries other inputs first
    cpus: Sequence[int] | None = None  # of this machine, for the library's threads


@dataclass(frozen=True)
class NetworkRun:
    comparison: "Comparison | None"
    place: str  # for a user: what it was timed on, or else what was checked
    samples: Sequence[float] = ()  # seconds; none where the device cannot time
    peer_samples: Sequence[float] = ()  # none unless ONNX Runtime ran beside it
    noise: str = ""  # why the times cannot be trusted
    profiles: Sequence[Sequence[float]] = ()  # the seconds of each call, in some runs
    untimed: str = ""  # why a GPU's network ran on none

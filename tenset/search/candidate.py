"""A program on its way from a sketch to the library."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from tenset.backend.compiled import CompiledKernel
from tenset.program.task import Program
from tenset.records.tuning_log import Trial


class Candidate(NamedTuple):
    """It is sampled, scored, measured and built, and each of those fills one field."""

    program: Program  # hashable: its steps are tuples
    choices: Mapping[str, Hashable] = {}  # wherever its sketch had more than one option
    score: float = math.nan  # the cost model's
    trial: Trial | None = None  # None if the cost model alone chose it
    compiled: CompiledKernel | None = None  # None also if an earlier run measured it

    @property
    def latency_seconds(self) -> float:
        return self.trial.latency_seconds if self.trial else math.inf

    @property
    def kernel(self) -> CompiledKernel:
        """Of one that is built."""
        assert self.compiled
        return self.compiled

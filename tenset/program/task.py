"""A task: one computation to tune, and the graphs that can compute it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tenset.program.graph import ComputeGraph
from tenset.program.steps import Steps, frozen_step

DIRECT = "direct"


@dataclass(frozen=True)
class Task:
    name: str  # for people, such as "conv 3x3 56x56x64->64"
    variants: Mapping[str, ComputeGraph]  # the task's own graph is DIRECT
    calls: int = 1  # in one run of the network

    @property
    def graph(self) -> ComputeGraph:
        return self.variants[DIRECT]

    def paired(self, program: "Program") -> tuple[ComputeGraph, Steps]:
        """As a device builds it."""
        return self.variants[program.variant], program.steps


class Program(NamedTuple):
    variant: str
    steps: Steps

    def frozen(self) -> "Program":
        """Hashable: a log gives lists where a sketch writes tuples."""
        return Program(self.variant, tuple(map(frozen_step, self.steps)))

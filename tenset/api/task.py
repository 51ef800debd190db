"""A computation to schedule: from a task file, from a log, or written in `tvm.te`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tenset.errors import TensetError
from tenset.program import task as internal
from tenset.program.graph import ComputeGraph
from tenset.program.operators.recognise import describe
from tenset.program.operators.variants import task_of
from tenset.records.catalog import Workload
from tenset.records.task_file import workload_key
from tenset.runtime.ports import Port, bind, conform


class Task:
    """One computation. It prints as the definition of each of its stages."""

    def __init__(self, workload: Workload, stage_names: Mapping[Any, str] | None = None) -> None:
        self._workload = workload
        self._stage_names = stage_names or {}  # of the te tensors that it was registered with

    @property
    def key(self) -> str:
        """The workload key, as records spell it."""
        task = self._workload.task
        return workload_key(task, internal.DIRECT) if isinstance(task, internal.Task) else task.key

    @property
    def name(self) -> str:
        task = self._workload.task
        return task.name if isinstance(task, internal.Task) else describe(task.graph)

    @property
    def flops(self) -> int:
        return self._graph.flops

    @property
    def inputs(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input by name, in the order in which a program takes them."""
        return {stage.name: stage.shape for stage in self._graph.inputs}

    @property
    def is_inferred(self) -> bool:
        """Whether it was recovered from a log, for lack of a task file."""
        return self._workload.is_inferred

    def evaluate(self, /, *inputs: Any, **named: Any) -> np.ndarray:
        """The output by NumPy alone, with no schedule: what every program must give."""
        from tenset.program.evaluate import evaluate

        ports = self._ports
        return evaluate(self._graph, list(map(conform, ports, bind(ports, inputs, named))))

    def __str__(self) -> str:
        return str(self._graph)

    def __repr__(self) -> str:
        return f"<Task {self.key}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def _graph(self) -> ComputeGraph:
        return self._workload.task.graph

    @property
    def _ports(self) -> list[Port]:
        return [Port(stage.name, stage.shape, str(stage.dtype)) for stage in self._graph.inputs]

    @cached_property
    def _tunable(self) -> internal.Task:
        """With its variants, as if it were a network's only call."""
        task = self._workload.task
        return replace(task, calls=1) if isinstance(task, internal.Task) else task_of(task.graph)


def checked_task(task: object) -> Task:
    if not isinstance(task, Task):
        raise TensetError(
            f"a {type(task).__name__} is not a task; "
            "make one with tenset.register(tensors), or take a record's .task"
        )
    return task


def register(tensors: Sequence[Any], *, weights: Sequence[Any] = (), name: str = "") -> Task:
    """A task from `tvm.te` tensors: the placeholders, then the output.

    `weights` are the placeholders that stay the same from call to call, whose layout is ours.
    """
    from tenset.frontend.from_te import graph_from_te

    graph, stage_names = graph_from_te(tensors, weights)
    task = task_of(graph)
    return Task(Workload(replace(task, name=str(name or task.name)), internal.DIRECT), stage_names)

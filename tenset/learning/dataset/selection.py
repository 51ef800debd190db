"""Which tasks a dataset takes: by the networks that they belong to, and by machine."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from tenset.errors import ProgramError
from tenset.program.operators.recognise import signature
from tenset.program.task import Task
from tenset.records.catalog import Catalog, NetworkTasks, Workload, identity
from tenset.records.tenset_tasks import PickledTask

_HOLD_OUTS = {
    "resnet-50": ("resnet_50",),
    "all_five": ("resnet_18", "resnet_50", "mobilenet_v2", "resnext_50", "bert_tiny", "bert_base"),
}


@dataclass(frozen=True)
class TaskSet:
    """The tasks of some networks. TenSet's keys compare among themselves. Our own tasks and
    inferred ones have other keys, so they compare by the main stage's kind and shape."""

    networks: Sequence[NetworkTasks]

    @cached_property
    def _identities(self) -> set[str]:
        return {identity(task) for network in self.networks for task in network.tasks}

    @cached_property
    def _own_signatures(self) -> set[Hashable]:
        return self._signatures_of(Task)

    @cached_property
    def _all_signatures(self) -> set[Hashable]:
        return self._own_signatures | self._signatures_of(PickledTask)

    def _signatures_of(self, kind: type) -> set[Hashable]:
        signatures = set()
        for task in (task for network in self.networks for task in network.tasks):
            if isinstance(task, kind):
                with suppress(ProgramError):
                    signatures.add(signature(task.graph))
        return signatures

    def __contains__(self, workload: Workload) -> bool:
        task = workload.task
        if identity(task) in self._identities:
            return True
        has_other_key = isinstance(task, Task) or workload.is_inferred
        signatures = self._all_signatures if has_other_key else self._own_signatures
        return bool(signatures) and signature(task.graph) in signatures


@dataclass(frozen=True)
class Selection:
    within: TaskSet | None = None
    without: TaskSet = TaskSet(())
    machines: frozenset[str] = frozenset()  # all of them, if empty

    def takes(self, workload: Workload, machine: str) -> bool:
        return (
            (not self.machines or machine in self.machines)
            and workload not in self.without
            and (self.within is None or workload in self.within)
        )


def zoo_name(name: str) -> str:
    """Flags and our own task files have a network's name as the user typed it."""
    word = name.lower().replace("-", "_")
    return "bert_base" if word == "bert" else word


def batch_size_1(catalog: Catalog) -> TaskSet:
    return TaskSet([network for network in catalog.networks if network.shape[:1] == (1,)])


def held_out(catalog: Catalog, name: str) -> tuple[TaskSet, list[str]]:
    """With the networks that no task file has. resnet-50 is that network at every shape; all_five
    has its networks at batch 1."""
    among = catalog.networks if name == "resnet-50" else batch_size_1(catalog).networks
    found = {zoo_name(network.name) for network in among}
    networks = [network for network in among if zoo_name(network.name) in _HOLD_OUTS[name]]
    return TaskSet(networks), [each for each in _HOLD_OUTS[name] if each not in found]

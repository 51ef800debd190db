"""TenSet's task files: pickles of TVM objects, read without TVM and without running their code."""

import pickle
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tenset.errors import TensetError
from tenset.program.graph import ComputeGraph
from tenset.records.tvm_graph import graph_from_tvm_json


@dataclass(frozen=True)
class PickledTask:
    key: str  # the workload key, as records spell it
    weight: int  # calls in the network
    tensors: str = field(repr=False)  # the graph in TVM's JSON

    @cached_property
    def graph(self) -> ComputeGraph:
        """Raises ProgramError for a computation that compute graphs cannot express."""
        return graph_from_tvm_json(self.tensors)


class NetworkKey(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the first input
    target_kind: str


class _Inert:
    """Stands in for any TVM object, and only keeps its pickled state."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Text(str):
    def __setstate__(self, _: object) -> None:
        pass


class _TaskUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("tvm."):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not TVM's")
        return {"_new_object": lambda kind: kind(), "String": _Text}.get(name, _Inert)


def read_tenset_tasks(path: Path) -> list[PickledTask]:
    """A network's (tasks, weights), or all_tasks.pkl, whose tasks weigh 1."""
    with path.open("rb") as file:
        try:
            content = _TaskUnpickler(file).load()
            has_weights = len(content) == 2 and not isinstance(content[0], _Inert)
            tasks, weights = content if has_weights else (content, [1] * len(content))
            return [
                PickledTask(
                    str(task.state["workload_key"]),
                    int(weight),
                    str(task.state["compute_dag"].state["tensors"]),
                )
                for task, weight in zip(tasks, weights, strict=True)
            ]
        except Exception as error:  # a damaged pickle can raise anything
            cause = f" ({error})" if isinstance(error, pickle.UnpicklingError) else ""
            raise TensetError(
                f"{path}: is not a task file of TenSet's{cause}; "
                "use those in its network_info folder"
            ) from error


def network_key_of(path: Path) -> NetworkKey | None:
    """What a name such as `((resnet_50,[(1,3,224,224)]),llvm).task.pkl` says."""
    match = re.fullmatch(r"\(\((.+?),\[\(([\d,]+)\).*\),(\w+)\)\.task(?:\.pkl|s)", path.name)
    if not match:
        return None
    return NetworkKey(match[1], tuple(map(int, re.findall(r"\d+", match[2]))), match[3])

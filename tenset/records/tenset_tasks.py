"""TenSet's task files: pickles of TVM objects, read without TVM and without running their code."""

import pickle
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from tenset.errors import ProgramError, TensetError
from tenset.program.graph import ComputeGraph
from tenset.records.graph_json import graph_from_json, graph_to_json, typed
from tenset.records.task_file import DAMAGE
from tenset.records.tvm_graph import graph_from_tvm_json


@dataclass(frozen=True)
class PickledTask:
    key: str  # the workload key, as records spell it
    calls: int  # in one run of the network
    tensors: str = field(repr=False)  # the graph in TVM's JSON

    @cached_property
    def graph(self) -> ComputeGraph:
        """Raises ProgramError for a computation that compute graphs cannot express."""
        graph = graph_from_tvm_json(self.tensors)
        try:
            graph_from_json(graph_to_json(graph))  # which checks every type, arity and depth
        except DAMAGE as error:
            raise ProgramError("its compute graph is damaged") from error
        return graph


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
    def __new__(cls, text: object = "") -> "_Text":
        return super().__new__(cls, typed(text, str))  # str() of shared lists can take forever

    def __setstate__(self, _: object) -> None:
        pass


_ALLOWED = {
    "tvm.auto_scheduler.compute_dag.ComputeDAG": _Inert,
    "tvm.auto_scheduler.search_task.HardwareParams": _Inert,
    "tvm.auto_scheduler.search_task.SearchTask": _Inert,
    "tvm.ir.container.Array": _Inert,
    "tvm.ir.container.Map": _Inert,
    "tvm.runtime.container.String": _Text,
    "tvm.runtime.object.Object": _Inert,
    "tvm.target.target.Target": _Inert,
}
# What lists, tuples, dicts with text for keys, text, numbers and objects need, in protocols 2 to 5.
_OPCODES = """PROTO FRAME STOP MARK POP MEMOIZE BINPUT LONG_BINPUT BINGET LONG_BINGET NONE NEWTRUE
    NEWFALSE BININT BININT1 BININT2 BINFLOAT SHORT_BINUNICODE BINUNICODE EMPTY_LIST APPEND APPENDS
    EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_DICT SETITEM SETITEMS GLOBAL STACK_GLOBAL REDUCE
    NEWOBJ BUILD"""


class _Fields(dict):
    def __setitem__(self, key: object, value: object) -> None:
        super().__setitem__(typed(key, str), value)  # hashing nested tuples can take forever


class _TaskUnpickler(pickle._Unpickler):
    """The unpickler in C takes every opcode, and allocates whatever a memo's index asks for."""

    dispatch: ClassVar[dict[int, Any]] = {
        code: pickle._Unpickler.dispatch[code]
        for code in (getattr(pickle, name)[0] for name in _OPCODES.split())
    } | {pickle.EMPTY_DICT[0]: lambda self: self.append(_Fields())}

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path == "tvm.runtime.object._new_object":
            return lambda kind: kind()
        if path not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {path[:100]!r}, which is not allowed")
        return _ALLOWED[path]


def read_tenset_tasks(path: Path) -> list[PickledTask]:
    """A network's (tasks, counts), or all_tasks.pkl, whose tasks have one call each."""
    with path.open("rb") as file:
        try:
            content = _TaskUnpickler(file).load()
            has_calls = len(content) == 2 and not isinstance(content[0], _Inert)
            tasks, counts = content if has_calls else (content, [1] * len(content))
            if any(typed(calls, int) < 0 for calls in counts):
                raise ValueError("a negative count of calls")
            return [
                PickledTask(
                    _text(task.state["workload_key"]),
                    calls,
                    _text(task.state["compute_dag"].state["tensors"]),
                )
                for task, calls in zip(tasks, counts, strict=True)
            ]
        except Exception as error:  # a damaged pickle can raise anything
            cause = f" ({error})" if isinstance(error, pickle.UnpicklingError) else ""
            raise TensetError(
                f"{path}: is not a task file of TenSet's{cause}; "
                "use those in its network_info folder"
            ) from error


def _text(value: object) -> str:
    return typed(value, str).encode().decode()  # a pickle may hold lone surrogates


def network_key_of(path: Path) -> NetworkKey | None:
    """What a name such as `((resnet_50,[(1,3,224,224)]),llvm).task.pkl` says."""
    match = re.fullmatch(r"\(\((.+?),\[\(([\d,]+)\).*\),(\w+)\)\.task(?:\.pkl|s)", path.name)
    if not match:
        return None
    return NetworkKey(match[1], tuple(map(int, re.findall(r"\d+", match[2]))), match[3])

"""Our task file: what the keys of the log beside it stand for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path

import orjson

from tenset.errors import TensetError
from tenset.program.machine import Backend
from tenset.program.target import Target, parse_target
from tenset.program.task import DIRECT, Task
from tenset.records.compression import DECOMPRESSION_ERRORS, OPENERS, open_bytes, uncompressed_name
from tenset.records.graph_json import graph_from_json, graph_to_json, typed
from tenset.records.quantization import (
    Arithmetic,
    Quantization,
    arithmetic_from_json,
    quantization_from_json,
)
from tenset.system.files import printable, replacing

SUFFIX = ".tasks"
_FORMAT, _VERSION = "tenset tasks", 1
# Goes up when a release changes the graphs that it makes of a network. Logs of earlier importers
# are then matched to the new tasks by their shapes; see tuning/inheritance.py.
IMPORTER = 3
# What building a graph from damaged JSON raises.
DAMAGE = (LookupError, TypeError, ValueError, ArithmeticError, RecursionError)
_MAX_BYTES = 256 << 20
# Templates add a few variants with each batch, and the whole file is written again.
_graph_json = lru_cache(maxsize=1 << 12)(graph_to_json)


@dataclass(frozen=True)
class TaskFile:
    network: str
    target: Target
    cores: int
    tasks: tuple[Task, ...]
    batch_size: int = 1
    peak_gflops: float = 0  # measured on `cores` threads; 0 if unknown
    importer: int = IMPORTER  # of the tasks that have calls
    # An earlier importer's tasks stay, without calls. By digest, the tasks that took their places.
    heirs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    sizes: tuple[str, ...] = ()  # for people: the inputs that are open, then each sample's shapes
    quantization: Quantization | None = None  # if tune quantized the network
    arithmetic: Arithmetic | None = None  # if anyone did
    joins: bool = False  # whether the importer let several float products share a task
    is_simulated: bool = False  # whether some trials were timed on fewer cores, share by share
    backend: Backend = Backend.TENSET  # of its first trials


def simulation_note(threads: int) -> str:
    return (
        f"Trials' times are simulated for {threads} threads, which could not all run at once: "
        "each one's share is timed alone, which leaves out memory"
    )


def workload_key(task: Task, variant: str) -> str:
    return json.dumps([task.graph.digest, variant])


def _plain_task_file_of(log: Path) -> Path:
    return Path(f"{uncompressed_name(log)}{SUFFIX}")


def task_file_of(log: Path) -> Path:
    """`x.json.tasks` for `x.json` or `x.json.xz`, unless only a compressed one is there."""
    plain = _plain_task_file_of(log)
    names = (Path(f"{plain}{suffix}") for suffix in ("", *OPENERS))
    return next((path for path in names if path.exists()), plain)


def write_task_file(log: Path, task_file: TaskFile) -> None:
    tasks = [
        {
            "name": task.name,
            "weight": task.calls,
            "digest": task.graph.digest,
            "variants": {name: _graph_json(graph) for name, graph in task.variants.items()},
        }
        for task in task_file.tasks
    ]
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "network": printable(task_file.network),
        "target": str(task_file.target),
        "cores": task_file.cores,
        "batch_size": task_file.batch_size,
        "peak_gflops": task_file.peak_gflops,
        **({"importer": task_file.importer} if task_file.importer > 1 else {}),
        **({"heirs": task_file.heirs} if task_file.heirs else {}),
        **({"sizes": task_file.sizes} if task_file.sizes else {}),
        **({"quantization": asdict(task_file.quantization)} if task_file.quantization else {}),
        **({"arithmetic": asdict(task_file.arithmetic)} if task_file.arithmetic else {}),
        **({"joins": True} if task_file.joins else {}),
        **({"simulated": True} if task_file.is_simulated else {}),
        **({"takes_jobs": True} if task_file.backend == Backend.TENSET else {}),
        "tasks": tasks,
    }
    with replacing(_plain_task_file_of(log)) as draft:
        draft.write_text(json.dumps(document, separators=(",", ":"), default=int) + "\n")


def _target(text: str) -> Target:
    try:
        return parse_target(text)
    except TensetError as error:  # whose advice is for a flag, and names no file
        raise ValueError(text) from error


def read_task_file(path: Path) -> TaskFile:
    with open_bytes(path) as file:
        try:
            text = file.read(_MAX_BYTES + 1)
            if len(text) > _MAX_BYTES:
                raise TensetError(f"{path}: is over 256 MiB; name a task file that tune wrote")
            document = orjson.loads(text.decode("utf-8-sig"))  # no NaN, giant or lone surrogate
            if document["format"] != _FORMAT:
                raise ValueError("another format")
            if typed(document["version"], int) != _VERSION:
                raise TensetError(
                    f"{path}: is a task file of version {document['version']!r}, "
                    f"and this tenset reads {_VERSION}; upgrade tenset"
                )
            tasks = tuple(
                Task(
                    typed(task["name"], str),
                    {name: graph_from_json(graph) for name, graph in task["variants"].items()},
                    typed(task["weight"], int),
                )
                for task in document["tasks"]
            )
            if any(DIRECT not in task.variants or task.calls < 0 for task in tasks):
                raise ValueError("a task lacks its own graph, or has a negative count of calls")
            return TaskFile(
                typed(document["network"], str),
                _target(typed(document["target"], str)),
                typed(document["cores"], int),
                tasks,
                typed(document.get("batch_size", 1), int),
                float(document.get("peak_gflops", 0)),
                typed(document.get("importer", 1), int),
                {
                    old: [typed(each, str) for each in new]
                    for old, new in document.get("heirs", {}).items()
                },
                tuple(typed(each, str) for each in document.get("sizes", ())),
                quantization_from_json(cost) if (cost := document.get("quantization")) else None,
                arithmetic_from_json(share) if (share := document.get("arithmetic")) else None,
                typed(document.get("joins", False), bool),
                typed(document.get("simulated", False), bool),
                Backend.TENSET if document.get("takes_jobs") else Backend.EVEN_SHARES,
            )
        except (*DAMAGE, AttributeError, *DECOMPRESSION_ERRORS) as error:
            raise TensetError(
                f"{path}: is damaged, or is not a task file; "
                f"name or restore the {SUFFIX} file that tune wrote beside its log"
            ) from error

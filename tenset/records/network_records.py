"""Find a network's tasks, and the records that stand for them."""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tenset.errors import ProgramError
from tenset.program.operators.recognise import describe, signature
from tenset.program.task import Task
from tenset.records.catalog import Catalog, NetworkTasks, identity, read_network
from tenset.records.record import canonical_key
from tenset.records.tally import TaskTally
from tenset.records.tenset_tasks import PickledTask, network_key_of

_NAMED_BY_KEY = re.compile(r"\(\[([0-9a-f]{32})[,\]].*,\w+\)\.json")


class TaskLatency(NamedTuple):
    """One task's part in a network's latency."""

    name: str
    calls: int
    latency_seconds: float  # of one call; infinite without a record
    matched_by: str | None  # "key" or "shape"
    is_inferred: bool = False


def networks_in(
    task_files: Sequence[Path], is_wanted: Callable[[str], bool], target_kind: str
) -> Iterator[tuple[Path, NetworkTasks]]:
    """Only the wanted networks' pickles are read, as TenSet has hundreds."""
    for path in task_files:
        key = network_key_of(path)
        fits = key and is_wanted(key.name) and key.target_kind == target_kind
        if fits or (not key and path.suffix != ".pkl"):
            network = read_network(path)
            if is_wanted(network.name):
                yield path, network


def leading_word(key: str) -> str:
    """A key's hash or function. All variants of one of our tasks share it."""
    return canonical_key(key).partition(",")[0]


def may_have_tasks(log: Path, identities: set[str]) -> bool:
    """False only for a log that is named after another task, as in TenSet's folders."""
    named = _NAMED_BY_KEY.match(log.name)
    return not named or any(name.startswith(named[1]) for name in identities)


def shares_of(
    tasks: Sequence[Task | PickledTask], tallies: Sequence[TaskTally], catalog: Catalog
) -> list[TaskLatency]:
    """A task without records under its own key takes the best of the logs' other tasks whose main
    stage has the same kind and shape, and of those first one that is described the same."""
    measured = sorted((t for t in tallies if t.best), key=lambda tally: -tally.latency_seconds)
    by_key = {tally.identity: tally.latency_seconds for tally in measured}
    wanted = set(map(identity, tasks))
    others = [tally for tally in measured if tally.identity not in wanted]
    by_shape = _by_shape(others, catalog) if wanted - set(by_key) else {}
    shares = []
    for task in tasks:
        name, shape = _name_and_shape(task)
        if identity(task) in by_key:
            share = TaskLatency(name, task.calls, by_key[identity(task)], "key")
        elif alike := by_shape.get(shape):
            best = min(alike, key=lambda other: (other.name != name, other.latency_seconds))
            share = best._replace(name=name, calls=task.calls)
        else:
            share = TaskLatency(name, task.calls, math.inf, None)
        shares.append(share)
    return shares


def _name_and_shape(task: Task | PickledTask) -> tuple[str, Hashable]:
    with suppress(ProgramError):
        return describe(task.graph), signature(task.graph)
    return identity(task), identity(task)


def _by_shape(tallies: Sequence[TaskTally], catalog: Catalog) -> dict[Hashable, list[TaskLatency]]:
    found: dict[Hashable, list[TaskLatency]] = {}
    for tally in tallies:
        if tally.best and (workload := catalog.find(tally.best.log, tally.key)):
            name, shape = _name_and_shape(workload.task)
            share = TaskLatency(name, 1, tally.latency_seconds, "shape", workload.is_inferred)
            found.setdefault(shape, []).append(share)
    return found

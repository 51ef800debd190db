"""Match old workload keys to given tasks. TVM's hash of a computation changed between releases."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from tenset.errors import ProgramError
from tenset.program.graph import ComputeGraph
from tenset.program.replay import Plan, replay
from tenset.program.steps import Placement, Steps
from tenset.records.catalog import Workload
from tenset.records.record import canonical_key
from tenset.records.scan import Scan
from tenset.records.task_file import read_task_file, workload_key
from tenset.records.tenset_tasks import read_tenset_tasks

_SAMPLES = 16  # of a key's records, on which tasks are tried
_HASHED_KEY = re.compile(r"[0-9a-f]{32}((?:,\d+)*)")


@dataclass
class Match:
    key: str  # as its first record spells it
    hits: int = 0
    samples: list[Steps] = field(default_factory=list)
    candidates: list[str] = field(default_factory=list)  # keys of the tasks that fit equally well

    @property
    def new_key(self) -> str | None:
        return self.candidates[0] if len(self.candidates) == 1 else None


def workloads_in(task_files: Iterable[Path]) -> dict[str, Workload]:
    workloads: dict[str, Workload] = {}
    for path in task_files:
        if path.suffix == ".pkl":
            workloads |= {task.key: Workload(task) for task in read_tenset_tasks(path)}
        else:
            for task in read_task_file(path).tasks:
                workloads |= {
                    workload_key(task, name): Workload(task, name) for name in task.variants
                }
    return workloads


def match_keys(scan: Scan, workloads: dict[str, Workload]) -> dict[str, Match]:
    """By the canonical form of each key in the logs."""
    matches: dict[str, Match] = {}
    for _, record in scan.records():
        old = canonical_key(record.key)
        match = matches.get(old) or matches.setdefault(old, Match(record.key))
        match.hits += 1
        if len(match.samples) < _SAMPLES:
            match.samples.append(record.steps)
    spelling = {canonical_key(key): key for key in workloads}
    shapes = {key: _shapes(key, workloads[key]) for key in spelling.values()}
    for old, match in matches.items():
        if old in spelling:
            match.candidates = [spelling[old]]
        elif hashed := _HASHED_KEY.fullmatch(old):
            alike = {key: workloads[key] for key in shapes if hashed[1] in ("", shapes[key])}
            match.candidates = _best_fits(match.samples, alike)
    return matches


def migrated(scan: Scan, matches: dict[str, Match]) -> Iterator[bytes]:
    """Comments, and records whose key has no match, stay as they are."""
    for line in scan.lines():
        match = matches.get(canonical_key(line.record.key)) if line.record else None
        if line.record and match and match.new_key not in (None, line.record.key):
            value = orjson.loads(line.text)
            value["i"][0][0] = match.new_key
            yield orjson.dumps(value)
        else:
            yield line.text


def _shapes(key: str, workload: Workload) -> str:
    """The sizes of all arguments, as they follow the hash in a canonical key."""
    if (hashed := _HASHED_KEY.fullmatch(canonical_key(key))) and hashed[1]:
        return hashed[1]
    try:
        graph = workload.graph
    except ProgramError:
        return ""
    return "".join(f",{size}" for name in graph.arguments for size in graph.by_name[name].shape)


def _best_fits(samples: Sequence[Steps], workloads: dict[str, Workload]) -> list[str]:
    """Most samples must replay. Steps also replay on a task with a longer epilogue, but they leave
    its extra stages untouched."""
    scores = {}
    for key, workload in workloads.items():
        untouched = list(_untouched_counts(workload, samples))
        if 2 * len(untouched) > len(samples):
            scores[key] = (len(untouched), -min(untouched))
    return [key for key, score in scores.items() if score == max(scores.values())]


def _untouched_counts(workload: Workload, samples: Sequence[Steps]) -> Iterator[int]:
    """For each sample that replays."""
    for steps in samples:
        try:
            if _has_extents(workload.graph, steps):
                yield sum(map(_is_untouched, replay(workload.graph, steps)))
        except (ProgramError, LookupError, TypeError, ValueError):
            continue


def _has_extents(graph: ComputeGraph, steps: Steps) -> bool:
    """A split states its loop's extent, or 0 where Ansor did not know it."""
    for number, step in enumerate(steps):
        match step:
            case ["SP", stage, loop, extent, *_] if extent:
                plan = replay(graph, steps[:number])[stage]
                is_whole = plan.placement == Placement.ROOT
                if is_whole and plan.extents(plan.stage.shape)[plan.loops[loop]] != extent:
                    return False
    return True


def _is_untouched(plan: Plan) -> bool:
    is_annotated = any(loop.annotation for loop in plan.loops)
    is_touched = plan.relations or plan.placement != Placement.ROOT or is_annotated
    return bool(plan.stage.body) and not is_touched

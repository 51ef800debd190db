"""Match old workload keys to given tasks. TVM's hash of a computation changed between releases."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import orjson

from tenset.errors import ProgramError
from tenset.program.replay import Plan, replay
from tenset.program.steps import Placement, Steps
from tenset.records.catalog import Workload
from tenset.records.inferred_steps import has_extents
from tenset.records.record import canonical_key
from tenset.records.scan import Scan

_SAMPLES = 16  # of a key's records, on which tasks are tried
_HASHED_KEY = re.compile(r"[0-9a-f]{32}((?:,\d+)*)")


@dataclass
class KeyMatch:
    key: str  # as its first record spells it
    hits: int = 0
    samples: list[Steps] = field(default_factory=list)
    candidates: list[str] = field(default_factory=list)  # keys of the tasks that fit equally well

    @property
    def new_key(self) -> str | None:
        return self.candidates[0] if len(self.candidates) == 1 else None


def match_keys(scan: Scan, workloads: dict[str, Workload]) -> dict[str, KeyMatch]:
    """By the canonical form of each key in the logs."""
    matches: dict[str, KeyMatch] = {}
    for _, record in scan.records():
        old = canonical_key(record.key)
        match = matches.get(old) or matches.setdefault(old, KeyMatch(record.key))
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


def migrated(scan: Scan, matches: dict[str, KeyMatch]) -> Iterator[bytes]:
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
        untouched = []  # for each sample that replays
        for steps in samples:
            with suppress(ProgramError, LookupError, TypeError, ValueError):
                if has_extents(workload.graph, steps):
                    untouched.append(sum(map(_is_untouched, replay(workload.graph, steps))))
        if 2 * len(untouched) > len(samples):
            scores[key] = (len(untouched), -min(untouched))
    return [key for key, score in scores.items() if score == max(scores.values())]


def _is_untouched(plan: Plan) -> bool:
    is_annotated = any(loop.annotation for loop in plan.loops)
    is_touched = plan.relations or plan.placement != Placement.ROOT or is_annotated
    return bool(plan.stage.body) and not is_touched

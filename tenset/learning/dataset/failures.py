"""Which tasks have no successful trial, and how their trials failed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import zstandard

from tenset.errors import TensetError
from tenset.learning.dataset.store import Chunk, Measurements, TaskOnMachine, read_chunks
from tenset.records.record import error_name, parse_record

SUCCESS = ""

Results = Counter[str]  # trials, by the name of their error or SUCCESS


def results_of(chunk: Chunk) -> Results:
    """One success stands for all of a chunk that has any, which saves parsing its lines."""
    if np.isfinite(chunk.latency_seconds).any():
        return Counter([SUCCESS])
    if not chunk.graph:  # MetaSchedule keeps no cause
        return Counter({error_name(0): len(chunk.latency_seconds)})
    lines = zstandard.decompress(chunk.lines).split(b"\n")
    return Counter(error_name(parse_record(line).error) for line in lines)


def wholly_failed(results: Mapping[TaskOnMachine, Results]) -> dict[TaskOnMachine, Results]:
    return {owner: each for owner, each in results.items() if not each[SUCCESS]}


def all_failed(results: Iterable[Results], which: str = "") -> str:
    """Such as "all 5 trials failed (3 run_timeout_error, 2 wrong_answer_error)"."""
    total = sum(results, Counter[str]())
    kinds = ", ".join(f"{count:,} {name}" for name, count in total.most_common())
    trials = f"all {total.total():,} trials" if total.total() > 1 else "the only trial"
    return f"{trials}{f' {which}' * bool(which)} failed ({kinds})"


def failed_tasks_in(paths: Sequence[Path], dataset: Measurements) -> dict[TaskOnMachine, Results]:
    """`dataset` is that of the files. It raises if those are all of its tasks."""
    succeeded = np.zeros(len(dataset.tasks), bool)
    succeeded[dataset.groups[np.isfinite(dataset.latency_seconds)]] = True
    failed = {dataset.tasks[number]: Counter[str]() for number in np.flatnonzero(~succeeded)}
    for chunk in (chunk for path in paths if failed for chunk in read_chunks(path)):
        if chunk.owner in failed:
            failed[chunk.owner] += results_of(chunk)
    if failed and not succeeded.any():
        raise nothing_to_learn(", ".join(map(str, paths)), failed.values())
    return failed


def nothing_to_learn(source: str, results: Iterable[Results]) -> TensetError:
    return TensetError(
        f"{source}: {all_failed(results)}, so there is nothing to learn; "
        "remove the cause, and measure again"
    )

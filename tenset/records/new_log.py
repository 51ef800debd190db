"""Write a new log from the lines of others: whole or not at all, and never over a measurement."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tenset.errors import TensetError
from tenset.program.task import Task
from tenset.records.compression import open_bytes
from tenset.records.record import Record, canonical_key
from tenset.records.scan import Line
from tenset.records.task_file import TaskFile, read_task_file, task_file_of, write_task_file
from tenset.system.files import check_writable, replacing


def check_new(log: Path) -> None:
    check_writable(log)
    _check_free(log)


def _check_free(log: Path) -> None:
    if log.exists() and (log.stat().st_size or not log.is_file()):
        raise TensetError(f"{log}: exists already; remove it, or give --out-file another name")


def own_task_files(logs: Iterable[Path]) -> list[Path]:
    return [path for path in map(task_file_of, logs) if path.is_file()]


def write_log(log: Path, lines: Iterable[bytes], task_files: Sequence[Path] = ()) -> None:
    """Compressed as its name says. Task files of ours become one, beside the log."""
    check_new(log)
    task_file = _joined([read_task_file(path) for path in task_files]) if task_files else None
    beside = task_file_of(log)
    if task_file and beside.exists() and read_task_file(beside) != task_file:
        raise TensetError(f"{beside}: belongs to another log; give --out-file another name")
    with replacing(log) as draft:
        with open_bytes(draft, "wb") as file:
            for line in lines:
                file.write(line + b"\n")
        _check_free(log)  # another process may have begun it meanwhile
        if task_file and not beside.exists():
            write_task_file(log, task_file)


def _joined(files: Sequence[TaskFile]) -> TaskFile:
    tasks: dict[str, Task] = {}
    for task in (task for file in files for task in file.tasks):
        first = tasks.setdefault(task.graph.digest, task)
        tasks[task.graph.digest] = replace(first, variants={**task.variants, **first.variants})
    networks = dict.fromkeys((file.network, file.batch_size) for file in files)
    return replace(
        files[0],
        network=" + ".join(name for name, _ in networks),
        tasks=tuple(tasks.values()),
        importer=min(file.importer for file in files),
        heirs={old: new for file in files for old, new in file.heirs.items()},
    )


def _measurement(record: Record) -> bytes:
    """The same for the same run, however its line is spelt."""
    task = [canonical_key(record.key), record.target.split(), record.target_host, record.hardware]
    numbers = map(float, (*record.costs, record.error, record.seconds, record.timestamp))
    return repr([task, record.layout_rewrite, record.input_names, record.steps, *numbers]).encode()


def without_duplicates(lines: Iterable[Line], counts: Counter[str]) -> Iterator[bytes]:
    """Counts "records" and "duplicates". Of comments, only a tuning log's notes are kept."""
    seen: set[bytes] = set()
    kept = False  # the line before

    def is_new(content: bytes) -> bool:
        size = len(seen)
        seen.add(hashlib.blake2b(content, digest_size=12).digest())
        return len(seen) > size

    for line in lines:
        if line.record:
            kept = is_new(_measurement(line.record))
            counts["records" if kept else "duplicates"] += 1
        elif line.text.startswith(b'# {"winner"'):
            kept = is_new(line.text)
        else:
            kept = kept and line.text.startswith(b'# {"predicted"')
        if kept:
            yield line.text

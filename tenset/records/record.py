"""One line of an auto_scheduler log: a program, and what measuring it gave.

{"i": [[key, target, hardware, target_host, layout_rewrite, input_names], [[], steps]],
 "r": [costs_in_seconds, error_number, total_cost, timestamp], "v": "v0.6"}

Older versions end the first list early: v0.2 after the target, v0.3 after the hardware, v0.4 there
or after target_host, and v0.5 after the layout rewrite.
"""

import codecs
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from tenset.errors import TensetError
from tenset.program.dtype import FLOAT32
from tenset.program.machine import machine_of
from tenset.program.steps import MAX_STEPS, Steps
from tenset.program.target import Target
from tenset.records.compression import DECOMPRESSION_ERRORS, OPENERS, open_bytes
from tenset.system.files import writing

MAX_LINE_BYTES = 1 << 20
FAILED_COST = 1e10
AUTOTVM = "an AutoTVM log, not auto_scheduler's"
METASCHEDULE = "a MetaSchedule log, not auto_scheduler's"

# What a task's missing fields stand for. Before v0.5, layouts were always rewritten on CPUs.
_TASK_DEFAULTS: list[Any] = [None, None, [], "", 2, []]
# No JSON string can hold either, as their quotes are not escaped.
_RECORD_START = re.compile(rb'(?:\xef\xbb\xbf)?\{\s*"i(?:nput)?"\s*:\s*\[\s*[\["]')
_COMMENT_AFTER_RECORD = re.compile(rb'(?<=\d"\})\s*(?:\xef\xbb\xbf)?(?=#)')


class MeasureErrorNo(IntEnum):
    NO_ERROR = 0
    INSTANTIATION_ERROR = 1
    COMPILE_HOST_ERROR = 2
    COMPILE_DEVICE_ERROR = 3
    RUNTIME_DEVICE_ERROR = 4
    WRONG_ANSWER_ERROR = 5
    BUILD_TIMEOUT_ERROR = 6
    RUN_TIMEOUT_ERROR = 7
    UNKNOWN_ERROR = 8


ERROR_NAMES = {error.value: error.name.lower() for error in MeasureErrorNo if error}


def error_name(number: int) -> str:
    """Of a record that failed."""
    return ERROR_NAMES.get(number, "unknown_error")


class RecordError(TensetError):
    """A line that is no record. The message is one of a few fixed causes."""


class Record(NamedTuple):
    key: str
    target: str
    hardware: tuple[int, ...]  # cores, vector bytes, cache line bytes, ...; empty in old logs
    layout_rewrite: int
    steps: Steps
    costs: list[float]
    error: int
    seconds: float  # spent on building and measuring
    timestamp: float
    target_host: str = ""
    input_names: tuple[str, ...] = ()  # of buffers that were registered with the task
    version: str = "v0.6"
    task_fields: int = 6  # how many the line spells out; 0 where it is of another format

    @property
    def is_foreign(self) -> bool:
        """Then `steps` are its knobs."""
        return not self.task_fields

    @property
    def latency_seconds(self) -> float:
        """Infinite if the run failed, and 0 if the program was never measured."""
        mean = sum(self.costs) / (len(self.costs) or 1)
        return math.inf if self.error or mean >= FAILED_COST else mean


def log_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, stripped, with their numbers. Lines that were joined for lack
    of a newline come apart, under one number. A line past the limit comes cut to one byte more
    than that. Where decompression fails, an empty line is the last."""
    number = 0
    with open_bytes(path) as file:
        try:
            while line := file.readline(MAX_LINE_BYTES + 1):
                number += 1
                if len(line) > MAX_LINE_BYTES and not line.endswith(b"\n"):
                    yield number, line
                    while line and not line.endswith(b"\n"):
                        line = file.readline(MAX_LINE_BYTES)
                elif line.rfind(b"{") == 0 and b"#" not in line:
                    yield number, line.rstrip()  # the fast twin of `_unjoined`, for a lone record
                else:
                    yield from ((number, part) for part in _unjoined(line) if part)
        except DECOMPRESSION_ERRORS:
            yield number + 1, b""


def _stripped(line: bytes) -> bytes:
    return line.strip().removeprefix(codecs.BOM_UTF8).lstrip()


def _unjoined(line: bytes) -> Iterator[bytes]:
    """For any line. `log_lines` has a fast twin for the usual one."""
    line = _stripped(line)
    starts = [match.start() for match in _RECORD_START.finditer(line, 1)]
    if line.startswith(b"# {") and not _RECORD_START.match(line, 2):  # a tuning log's note
        starts = [start for start in starts if not line.endswith(b'"winner":', 0, start)]
    elif line.startswith(b"#"):  # which may quote a record
        starts = [start for start in starts if not line.endswith((b"#", b" ", b"\t"), 0, start)]
    for start, end in zip([0, *starts], [*starts, len(line)], strict=True):
        yield from map(_stripped, _COMMENT_AFTER_RECORD.split(line[start:end], maxsplit=1))


def parse_record(line: bytes) -> Record:
    if not 0 < len(line) <= MAX_LINE_BYTES:
        raise RecordError("line over 1 MiB" if line else "damaged compression")
    try:
        return record_from_json(orjson.loads(line))
    except orjson.JSONDecodeError:
        raise RecordError("not UTF-8 JSON") from None


def record_from_json(value: Any) -> Record:
    try:
        task, (_, steps) = value["i"]
        fields = len(task)
        key, target, hardware, target_host, layout_rewrite, names = (
            task if fields == 6 else task + _TASK_DEFAULTS[fields:]
        )
        costs, error, seconds, timestamp = value["r"]
        version = value.get("v", "v0.6")
        if (
            type(key) is type(target) is type(target_host) is type(version) is str
            and type(steps) is type(costs) is type(hardware) is type(names) is list
            and type(error) is type(layout_rewrite) is type(sum(hardware)) is int
            and (not costs or min(costs) >= 0)
            and (not names or all(type(name) is str for name in names))
        ):
            if len(steps) > MAX_STEPS:
                raise RecordError(f"over {MAX_STEPS:,} steps")
            # Faster than Record(...). Adding 0 checks for a number, and keeps an int an int.
            return tuple.__new__(
                Record,
                (
                    key,
                    target,
                    tuple(hardware),
                    layout_rewrite,
                    steps,
                    costs,
                    error,
                    seconds + 0,
                    timestamp + 0,
                    target_host,
                    tuple(names),
                    version,
                    fields,
                ),
            )
    except (LookupError, TypeError, ValueError):
        pass
    raise RecordError(_what_else(value))


def _what_else(value: object) -> str:
    match value:
        case {"input": [str(), str(), *_], "config": _} | {"i": [str(), str(), *_], "r": _}:
            return AUTOTVM
        case [int(), [list(), _, *_]]:  # a workload's number, then a trace, times and a target
            return METASCHEDULE
        case [str(digest), str()] if digest.lstrip("-").isdigit():  # and the module in base64
            return METASCHEDULE
    return "not an auto_scheduler record"


def record_to_json(record: Record) -> dict[str, Any]:
    task = [
        record.key,
        record.target,
        list(record.hardware),
        record.target_host,
        record.layout_rewrite,
        list(record.input_names),
    ]
    is_whole = task[record.task_fields :] != _TASK_DEFAULTS[record.task_fields :]
    return {
        "i": [task if is_whole else task[: record.task_fields], [[], record.steps]],
        "r": [record.costs, record.error, record.seconds, record.timestamp],
        "v": "v0.6" if is_whole else record.version,
    }


def read_records(path: Path) -> Iterator[Record]:
    """Comments and damaged lines are passed over."""
    for _, line in log_lines(path):
        with suppress(RecordError):
            yield parse_record(line)


def own_record(
    key: str,
    target: Target,
    threads: int,
    steps: Steps,
    costs: list[float],
    error: int = 0,
    seconds: float = 0,
    timestamp: float = 0,
) -> Record:
    """As tenset writes one: its threads are the cores, and its weights are always packed."""
    hardware = (threads, FLOAT32.itemsize * machine_of(target, threads).lanes, 64, 0, 0, 0, 0, 0)
    return Record(key, str(target), hardware, 2, steps, costs, error, seconds, timestamp)


def json_line(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def first_line(path: Path) -> bytes:
    """The first that is no comment. It is empty where there is none, or no file."""
    lines = log_lines(path) if path.is_file() else ()
    return next((line for _, line in lines if not line.startswith(b"#")), b"")


def append_lines(log: Path, lines: Sequence[bytes]) -> None:
    if log.suffix in OPENERS:
        raise TensetError(f"{log}: a compressed log cannot grow; decompress it, or name another")
    with writing(log), log.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        was_cut = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * was_cut + b"".join(lines))
        file.flush()
        os.fsync(file.fileno())


def append_records(log: Path, records: Sequence[Record]) -> None:
    append_lines(log, [json_line(record_to_json(record)) for record in records])


def canonical_key(key: str) -> str:
    """One spelling for a workload key, whatever its spaces, and whether its shapes are nested."""
    return key.translate(dict.fromkeys(map(ord, '[]" ')))

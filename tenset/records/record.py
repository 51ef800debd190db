"""One line of an auto_scheduler log: a program, and what measuring it gave.

{"i": [[key, target, hardware, target_host, layout_rewrite, input_names], [[], steps]],
 "r": [costs_in_seconds, error_number, total_cost, timestamp], "v": "v0.6"}
"""

import codecs
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from tenset.errors import TensetError
from tenset.machine.hardware import machine_of
from tenset.machine.target import Target
from tenset.program.steps import Steps
from tenset.records.compression import DECOMPRESSION_ERRORS, OPENERS, open_bytes

MAX_LINE_BYTES = 1 << 20
FAILED_COST = 1e10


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

    @property
    def latency_seconds(self) -> float:
        """Infinite if the run failed, and 0 if the program was never measured."""
        mean = sum(self.costs) / (len(self.costs) or 1)
        return math.inf if self.error or mean >= FAILED_COST else mean


def log_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, stripped, with their numbers. A line past the limit comes cut
    to one byte more than that. Where decompression fails, an empty line is the last."""
    number = 0
    with open_bytes(path) as file:
        try:
            while line := file.readline(MAX_LINE_BYTES + 1):
                number += 1
                if len(line) > MAX_LINE_BYTES:
                    yield number, line
                    while line and not line.endswith(b"\n"):
                        line = file.readline(MAX_LINE_BYTES)
                elif line := line.removeprefix(codecs.BOM_UTF8).strip():  # joined logs have several
                    yield number, line
        except DECOMPRESSION_ERRORS:
            yield number + 1, b""


def parse_record(line: bytes) -> Record:
    if not 0 < len(line) <= MAX_LINE_BYTES:
        raise RecordError("line over 1 MiB" if line else "damaged compression")
    try:
        return record_from_json(orjson.loads(line))
    except orjson.JSONDecodeError:
        raise RecordError("not UTF-8 JSON") from None


def record_from_json(value: Any) -> Record:
    try:
        (key, target, *optional), (_, steps) = value["i"]
        costs, error, seconds, timestamp = value["r"]
        hardware = tuple(optional[0]) if optional else ()
        # v0.4 has no field for it, and rewrote layouts on CPUs.
        layout_rewrite = optional[2] if len(optional) > 2 else 2
        if (
            type(key) is type(target) is str
            and type(steps) is type(costs) is list
            and type(error) is type(layout_rewrite) is type(sum(hardware)) is int
            and min(costs, default=0) >= 0
        ):
            return Record(
                key,
                target,
                hardware,
                layout_rewrite,
                steps,
                costs,
                error,
                float(seconds),
                float(timestamp),
            )
    except (LookupError, TypeError, ValueError):
        pass
    raise RecordError("not an auto_scheduler record")


def record_to_json(record: Record) -> dict[str, Any]:
    task = [record.key, record.target, record.hardware, "", record.layout_rewrite, []]
    return {
        "i": [task, [[], record.steps]],
        "r": [record.costs, record.error, record.seconds, record.timestamp],
        "v": "v0.6",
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
    hardware = (threads, 4 * machine_of(target, threads).lanes, 64, 0, 0, 0, 0, 0)
    return Record(key, str(target), hardware, 2, steps, costs, error, seconds, timestamp)


def json_line(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def append_lines(log: Path, lines: Sequence[bytes]) -> None:
    if log.suffix in OPENERS:
        raise TensetError(f"{log}: a compressed log cannot grow; decompress it, or name another")
    with log.open("a+b") as file:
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

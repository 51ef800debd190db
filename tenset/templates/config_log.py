"""One line of an AutoTVM log: a config of a template, and what measuring it gave.

{"input": [target, template, args, kwargs],
 "config": {"index": 7, "code_hash": null, "entity": [[knob, kind, value], ...]},
 "result": [costs_in_seconds, error_number, total_cost, timestamp],
 "version": 0.2, "tvm_version": "0.8"}

Version 0.1 has "i", "r" and "v", and its config is the last of "i", with "i" and "e" inside.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from tenset.program.target import Target
from tenset.records.record import AUTOTVM, Record, RecordError, json_line, log_lines
from tenset.records.scan import OtherFormat

_FAILED_COST = 1e9
_DAMAGED = "a damaged AutoTVM record"


class ConfigRecord(NamedTuple):
    target: str
    template: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    number: int  # of the config, in the space of whoever wrote it
    knobs: Sequence[Sequence[Any]]  # each is a name, "sp", "re", "an" or "ot", and a value
    costs: Sequence[float]
    error: int  # a MeasureErrorNo
    seconds: float  # spent on building and measuring
    timestamp: float

    @property
    def latency_seconds(self) -> float:
        mean = sum(self.costs) / (len(self.costs) or 1)
        return mean if not self.error and 0 < mean < _FAILED_COST else math.inf

    @property
    def key(self) -> str:
        return task_key(self.template, self.args, self.kwargs)

    def as_record(self) -> Record:
        """For counting and merging, where knobs do as well as steps."""
        costs = list(self.costs) if self.latency_seconds < math.inf else [math.inf]
        result = costs, self.error, self.seconds, self.timestamp
        return Record(self.key, self.target, (), 0, self.knobs, *result, task_fields=0)


def task_key(template: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    return orjson.dumps([template, args, kwargs], option=orjson.OPT_SORT_KEYS).decode()


def short_name(key: str) -> str:
    """Such as "dense_pack.x86(128x768, 768x768, None, float32)"."""

    def text(value: Any) -> str:
        match value:
            case ["TENSOR", list(shape), str()]:
                return "x".join(map(str, shape))
        return str(value).replace(" ", "")

    template, args, kwargs = orjson.loads(key)
    words = [*map(text, args), *(f"{name}={text(value)}" for name, value in kwargs.items())]
    return f"{template}({', '.join(words)})"


def parse_config_record(line: bytes) -> ConfigRecord:
    try:
        value = orjson.loads(line)
    except orjson.JSONDecodeError:
        raise RecordError("not UTF-8 JSON") from None
    match value:
        case {
            "input": [str(target), str(template), list(args), dict(kwargs)],
            "config": {"index": int(number), "entity": list(knobs)},
            "result": [list(costs), int(error), seconds, timestamp],
        } | {
            "i": [
                str(target),
                str(template),
                list(args),
                dict(kwargs),
                _,
                {"i": int(number), "e": list(knobs)},
            ],
            "r": [list(costs), int(error), seconds, timestamp],
        } if all(map(_is_knob, knobs)) and all(
            type(each) in (int, float) and each >= 0 for each in (*costs, seconds, timestamp)
        ):
            try:
                orjson.dumps([template, args, knobs, kwargs])
            except orjson.JSONEncodeError:  # it reads deeper nesting than it writes
                raise RecordError(_DAMAGED) from None
            result = costs, error, seconds, timestamp
            return ConfigRecord(target, template, args, kwargs, number, knobs, *result)
    raise RecordError(_DAMAGED)


def _is_knob(value: object) -> bool:
    match value:
        case [str(), "ot", _] | [str(), "sp" | "re" | "an", list()]:
            return True
    return False


def read_configs(log: Path) -> Iterator[ConfigRecord]:
    """Comments and damaged lines are passed over."""
    for _, line in log_lines(log):
        with suppress(RecordError):
            yield parse_config_record(line)


def target_text(target: Target, threads: int) -> str:
    """These records have no other place for the threads."""
    return str(target.with_options(**{"num-cores": str(threads)}))


def config_line(record: ConfigRecord) -> bytes:
    costs = record.costs if record.latency_seconds < math.inf else [_FAILED_COST]
    return json_line(
        {
            "input": [record.target, record.template, record.args, record.kwargs],
            "config": {"index": record.number, "code_hash": None, "entity": record.knobs},
            "result": [costs, record.error, record.seconds, record.timestamp],
            "version": 0.2,
            "tvm_version": version("apache-tvm"),
        }
    )


FORMAT = OtherFormat(
    "AutoTVM", AUTOTVM, lambda line: parse_config_record(line).as_record(), short_name
)

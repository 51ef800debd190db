"""What each reader must do with any bytes: give a sound result, or raise TensetError."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tenset.errors import TensetError
from tenset.program.graph import ComputeGraph
from tenset.program.nest import loop_nest
from tenset.program.operators.recognise import describe, signature
from tenset.records.catalog import Catalog
from tenset.records.record import json_line, parse_record, read_records, record_to_json
from tenset.records.scan import Scan
from tenset.records.tally import tally_tasks
from tenset.records.task_file import read_task_file
from tenset.records.tenset_tasks import read_tenset_tasks

SAMPLES = Path(__file__).parents[1] / "tests" / "records" / "samples"


def _read_log(path: Path) -> None:
    records = list(read_records(path))
    for record in records:
        assert parse_record(json_line(record_to_json(record))) == record
        assert record.latency_seconds >= 0
    with suppress(TensetError):
        tallies = tally_tasks(Scan([path]), Catalog(infers=False))
        assert sum(tally.records for tally in tallies) == len(records)


def _use(graph: ComputeGraph) -> None:
    """As the commands do first with a graph."""
    (describe(graph) + str(graph) + graph.digest).encode()
    hash((signature(graph), graph.flops))
    loop_nest(graph, [])


def _read_pickle(path: Path) -> None:
    with suppress(TensetError):
        for task in read_tenset_tasks(path):
            task.key.encode()
            with suppress(TensetError):
                _use(task.graph)


def _read_task_file(path: Path) -> None:
    with suppress(TensetError):
        for task in read_task_file(path).tasks:
            task.name.encode()
            for graph in task.variants.values():
                _use(graph)


class Reader(NamedTuple):
    check: Callable[[Path], None]
    suffix: str  # of its files, and of its seeds among the samples


READERS = {
    "records": Reader(_read_log, ".json"),
    "pickle": Reader(_read_pickle, ".pkl"),
    "tasks": Reader(_read_task_file, ".tasks"),
}

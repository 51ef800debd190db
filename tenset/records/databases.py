"""MetaSchedule's JSON databases: a file of tuning records, beside a file of their workloads."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tenset.records.compression import uncompressed_name

_RECORDS, _WORKLOADS = "tuning_record", "workload"


class Database(NamedTuple):
    records: Path
    workloads: Path


def databases_among(logs: Sequence[Path]) -> list[Database]:
    """Empty unless the files are all of databases, as a dataset has one kind of features.

    The two of a database are known by their names, which are those of TVM's work folder.
    """
    databases = [
        Database(log, workloads)
        for log in logs
        if _RECORDS in log.name
        and (workloads := log.with_name(log.name.replace(_RECORDS, _WORKLOADS))).is_file()
    ]
    own = {path for database in databases for path in database}
    # A work folder also has text logs, in logs/.
    others = [log for log in logs if log not in own and not _is_text_log(log)]
    return [] if others else databases


def _is_text_log(path: Path) -> bool:
    return path.name.startswith("tvm.") and uncompressed_name(path).suffix == ".log"

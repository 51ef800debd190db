"""Train, update and ask a cost model from Python, or hand it to plain MetaSchedule."""

from collections import Counter
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from tenset.api.arguments import FileName, file_errors, path_of, whole_number
from tenset.api.logs import Record, load_records
from tenset.errors import TensetError
from tenset.learning.dataset.failures import nothing_to_learn
from tenset.learning.dataset.programs import Examples, Programs, Source, joined, labels_of
from tenset.learning.dataset.selection import Selection
from tenset.learning.dataset.store import TaskOnMachine
from tenset.learning.models.cost_model import Settings
from tenset.learning.models.table import Kind, load_model_of, new_model, shipped_model_path
from tenset.records.databases import databases_among
from tenset.records.folders import find_logs, machine_folder_of
from tenset.records.record import RecordError, error_name

Records = Iterable[Record] | FileName


class CostModel:
    """`kind` is a built-in model's name, or a class of your own, itself or as module:Class.

    A frozen model ignores updates.
    """

    def __init__(
        self,
        kind: Kind = "xgb",
        *,
        seed: int = 0,
        frozen: bool = False,
        objective: str = "regression",
        epochs: int = 50,
        batch_norm: bool = False,
        sigmoid: bool = False,
    ) -> None:
        if objective not in ("regression", "rank"):
            raise TensetError(f'objective must be "regression" or "rank", not {objective!r}')
        settings = Settings(
            objective, whole_number("epochs", epochs), bool(batch_norm), bool(sigmoid)
        )
        self._kind: Kind | None = _checked_kind(kind)
        self._inner = new_model(kind, whole_number("seed", seed, 0), settings)
        self._inner.is_frozen = bool(frozen)

    @classmethod
    def load(
        cls, path: FileName | None = None, *, kind: Kind | None = None, frozen: bool = False
    ) -> "CostModel":
        """By default the shipped model. Only a class of your own needs `kind`."""
        model = cls("random", frozen=frozen)
        model._kind = None if kind is None else _checked_kind(kind)
        model._read(shipped_model_path() if path is None else path_of(path))
        return model

    def fit(self, records: Records) -> None:
        """Train from nothing, on records or on a log."""
        measured = _measured(records)
        programs, latency_seconds, owners = _described(measured)
        if not np.isfinite(latency_seconds).any():
            results = Counter(error_name(each.error) for each in measured)
            raise nothing_to_learn(str(measured[0]._log), [results])
        numbers: dict[TaskOnMachine, int] = {}
        groups = np.array([numbers.setdefault(owner, len(numbers)) for owner in owners])
        self._inner.fit(Examples(programs, labels_of(latency_seconds, groups), groups))

    def update(self, records: Records) -> None:
        """Learn from more records, or from a log."""
        self._inner.observe(*_described(_measured(records)))
        self._inner.update()

    def predict(self, records: Records) -> np.ndarray:
        """A score for each, measured or not. Within a task, the highest should be the fastest."""
        listed = _listed(records)
        return self._inner.predict(_described(listed)[0]) if listed else np.zeros(0, np.float32)

    def save(self, path: FileName) -> None:
        with file_errors():
            self._inner.save(path_of(path))

    def for_metaschedule(self) -> Any:
        """A `PyCostModel` for `tune_tir`, `tune_relax` and `tune_tasks`. It updates this model."""
        from tenset.tuning.metaschedule.plugin import PluggedModel

        return PluggedModel(self._inner, self._read)

    def _read(self, path: Path) -> Any:
        with file_errors():
            loaded = load_model_of(path, self._kind)
        loaded.is_frozen, self._inner = self._inner.is_frozen, loaded
        return loaded

    def __repr__(self) -> str:
        return f"<CostModel {self._inner.name}>"


def _checked_kind(kind: object) -> Kind:
    if not isinstance(kind, str | type):
        raise TensetError(f"a {type(kind).__name__} is no kind of model; pass a name or a class")
    return kind


def _listed(records: Records) -> list[Record]:
    if isinstance(records, str | PathLike):
        with file_errors():
            if databases_among(find_logs([path_of(records)])):
                raise TensetError(
                    f"{records}: is a MetaSchedule database; learn from it with "
                    "'tenset make-dataset --logs' and 'tenset train'"
                )
        return load_records(records)
    listed = list(records) if isinstance(records, Iterable) else [records]
    if not all(isinstance(record, Record) for record in listed):
        raise TensetError("a cost model takes one name of a log or a folder, or a list of Records")
    return listed


def _measured(records: Records) -> list[Record]:
    if not (measured := [each for each in _listed(records) if each._fields.latency_seconds]):
        raise TensetError(
            "no record was measured, so there is nothing to learn; pass some that were"
        )
    return measured


def _described(records: list[Record]) -> tuple[Programs, np.ndarray, list[TaskOnMachine]]:
    """With their latencies and tasks, in the records' order."""
    alike: dict[tuple, list[int]] = {}
    for position, record in enumerate(records):
        fields = record._fields
        key = record._log, fields.key, fields.target, fields.hardware, fields.layout_rewrite
        alike.setdefault(key, []).append(position)
    parts = [_of_one_task([records[each] for each in positions]) for positions in alike.values()]
    order = np.argsort(np.concatenate(list(alike.values())))
    owners = [owner for programs, owner in parts for _ in range(len(programs))]
    return (
        joined([programs for programs, _ in parts]).take(order),
        np.array([record.latency_seconds for record in records]),
        [owners[each] for each in order],
    )


def _of_one_task(records: list[Record]) -> tuple[Programs, TaskOnMachine]:
    from tenset.learning.dataset.batches import context_of
    from tenset.learning.features.featurize import featurize

    first, steps = records[0], [record._fields.steps for record in records]
    graph, folder = first.task._workload.graph, machine_folder_of(first._log)
    try:
        context = context_of(first._logs._catalog, Selection(), first._log, first._fields, folder)
    except RecordError as error:
        raise first._error(f"{error}; leave out such records") from None
    assert context  # an empty selection takes all
    values, errors = featurize(graph, context.machine, steps, first._fields.layout_rewrite != 0)
    for record, cause in zip(records, errors, strict=True):
        if cause:
            raise record._error(f"{cause}; leave out this record")
    sources = [Source(each, graph, context.machine) for each in steps]
    return Programs(values, lambda: sources), context.owner

"""Read batches on a Ray cluster's nodes, which need not see the logs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tenset.errors import TensetError
from tenset.learning.dataset.batches import NO_TASK, Batch, BatchContents, BatchReader
from tenset.learning.dataset.workers import submitted_ahead
from tenset.system.cluster import working_nodes

_readers: dict[Any, BatchReader] = {}  # in a worker: unpickled once, and its graphs built once


def _read(reader: list[Any], method: str, batch: Batch) -> BatchContents:
    import ray

    if reader[0] not in _readers:
        _readers.clear()
        _readers[reader[0]] = ray.get(reader[0])
    return getattr(_readers[reader[0]], method)(batch)


def read_on_ray(
    ray: Any, reader: BatchReader, method: str, batches: Iterable[Batch]
) -> Iterator[tuple[Batch, BatchContents]]:
    """In order. Ray runs a batch again if its node dies."""
    if not (cpus := sum(working_nodes(ray).values())):
        raise TensetError("--ray: no node has a CPU; add one with 'ray start --address'")
    shared = ray.put(replace(reader, catalog=replace(reader.catalog, infers=False)))
    read = partial(ray.remote(max_retries=8)(_read).remote, [shared], method)
    for batch, reference in submitted_ahead(read, batches, 2 * cpus):
        contents = ray.get(reference)
        # Inferring a task takes the whole log, which is here.
        yield batch, getattr(reader, method)(batch) if NO_TASK in contents.skipped else contents

"""Read batches on a Ray cluster's nodes, which need not see the logs."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tenset.errors import TensetError
from tenset.learning.dataset.batches import NO_TASK, Batch, BatchReader, Outcome
from tenset.system.cluster import working_nodes

_readers: dict[Any, BatchReader] = {}  # in a worker: unpickled once, and its graphs built once


def _read(reader: list[Any], method: str, batch: Batch) -> Outcome:
    import ray

    if reader[0] not in _readers:
        _readers.clear()
        _readers[reader[0]] = ray.get(reader[0])
    return getattr(_readers[reader[0]], method)(batch)


def read_on_ray(
    ray: Any, reader: BatchReader, method: str, batches: Iterable[Batch]
) -> Iterator[tuple[Batch, Outcome]]:
    """In order. Ray runs a batch again if its node dies."""
    if not (cpus := sum(working_nodes(ray).values())):
        raise TensetError("--ray: no node has a CPU; add one with 'ray start --address'")
    shared = ray.put(replace(reader, catalog=replace(reader.catalog, infers=False)))
    read, pending = ray.remote(max_retries=8)(_read), deque[tuple[Batch, Any]]()

    def oldest() -> tuple[Batch, Outcome]:
        batch, reference = pending.popleft()
        outcome = ray.get(reference)
        # Inferring a task takes the whole log, which is here.
        return batch, getattr(reader, method)(batch) if NO_TASK in outcome.skipped else outcome

    for batch in batches:
        pending.append((batch, read.remote([shared], method, batch)))
        if len(pending) > 2 * cpus:
            yield oldest()
    while pending:
        yield oldest()

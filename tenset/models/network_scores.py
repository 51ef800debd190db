"""Score a cost model on whole networks, with measured records in place of a search."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tenset.dataset.store import Chunk
from tenset.errors import TensetError
from tenset.models.cost_model import CostModel
from tenset.models.metrics import Metrics, ScoredTask, metrics_of, top_k_score
from tenset.records.catalog import NetworkTasks, identity


class NetworkScore(NamedTuple):
    top1: float
    top5: float
    measured_tasks: int
    tasks: int


def usual_shapes(networks: Iterable[NetworkTasks]) -> dict[str, NetworkTasks]:
    """One for each name: the smallest batch, then 224 pixels or 128 tokens, else the least."""

    def rank(network: NetworkTasks) -> tuple:
        is_usual = network.shape[1:] in ((3, 224, 224), (128,))
        return network.name, network.shape[:1], not is_usual, network.shape

    chosen: dict[str, NetworkTasks] = {}
    for network in sorted(networks, key=rank):
        chosen.setdefault(network.name, network)
    return chosen


def score_tasks(model: CostModel, chunks: Iterable[Chunk]) -> dict[str, ScoredTask]:
    """By the tasks' identities. A task without a successful run says nothing, and is left out."""
    parts: dict[str, list[ScoredTask]] = {}
    machines: dict[str, str] = {}
    for chunk in chunks:
        if (first := machines.setdefault(chunk.task, chunk.machine)) != chunk.machine:
            raise TensetError(
                f"the records mix the machines {first!r} and {chunk.machine!r}; "
                "give each its own folder under dataset/measure_records"
            )
        parts.setdefault(chunk.task, []).append(
            ScoredTask(model.predict(chunk.rows), chunk.latency_seconds)
        )
    tasks = {
        task: ScoredTask(*map(np.concatenate, zip(*scored, strict=True)))
        for task, scored in parts.items()
    }
    return {task: scored for task, scored in tasks.items() if scored.latency_seconds.min() < np.inf}


def metrics_of_tasks(tasks: Collection[ScoredTask]) -> Metrics:
    return metrics_of(
        np.concatenate([task.scores for task in tasks]),
        np.concatenate([task.latency_seconds.min() / task.latency_seconds for task in tasks]),
        np.arange(len(tasks)).repeat([len(task.scores) for task in tasks]),
    )


def score_network(network: NetworkTasks, scored: Mapping[str, ScoredTask]) -> NetworkScore | None:
    """Over the tasks that have records; None if there are none."""
    measured = [
        (task.weight, scored[identity(task)])
        for task in network.tasks
        if identity(task) in scored and task.weight > 0
    ]
    if not measured:
        return None
    return NetworkScore(
        top_k_score(measured, 1), top_k_score(measured, 5), len(measured), len(network.tasks)
    )

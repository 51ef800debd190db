"""Score a cost model on whole networks, with measured records in place of a search."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tenset.errors import TensetError
from tenset.learning.dataset.programs import Programs
from tenset.learning.dataset.store import Chunk
from tenset.learning.models.cost_model import CostModel
from tenset.learning.models.metrics import Metrics, ScoredTask, metrics_of, top_k_score
from tenset.records.catalog import NetworkTasks, identity

TOPS = (1, 5, 10)
_SAMPLE_ROWS = 24  # of a task


class Evaluation(NamedTuple):
    """Tasks go by their identities. One without a successful run says nothing, and is left out."""

    scored: list[dict[str, ScoredTask]]  # for each model
    names: dict[str, str]
    samples: dict[str, Programs]  # a few programs of each
    repeats: list[list[float]]  # the latencies of each program that was measured again


class NetworkScore(NamedTuple):
    top1: float
    top5: float
    top10: float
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


def score_tasks(models: Sequence[CostModel], chunks: Iterable[Chunk]) -> Evaluation:
    parts: dict[str, list[np.ndarray]] = {}  # each has the latencies, then each model's scores
    machines: dict[str, str] = {}
    result = Evaluation([{} for _ in models], {}, {}, [])
    measured: dict[tuple[str, int], list[float]] = {}
    for chunk in chunks:
        if (first := machines.setdefault(chunk.task, chunk.machine)) != chunk.machine:
            raise TensetError(
                f"the records mix the machines {first!r} and {chunk.machine!r}; "
                "give each its own folder under dataset/measure_records"
            )
        programs = chunk.programs
        for key, seconds in zip(chunk.program_keys, chunk.latency_seconds.tolist(), strict=True):
            measured.setdefault((chunk.task, key), []).append(seconds)
        if chunk.task not in parts:
            sample = programs.take(np.arange(0, len(programs), -(-len(programs) // _SAMPLE_ROWS)))
            result.names[chunk.task], result.samples[chunk.task] = chunk.name, sample
        parts.setdefault(chunk.task, []).append(
            np.array([chunk.latency_seconds, *(model.predict(programs) for model in models)])
        )
    for task, tables in parts.items():
        latency_seconds, *scores = np.hstack(tables)
        if latency_seconds.min() < np.inf:
            for scored, own in zip(result.scored, scores, strict=True):
                scored[task] = ScoredTask(own, latency_seconds)
    result.repeats.extend(own for own in measured.values() if own[1:])
    return result


def metrics_of_tasks(tasks: Collection[ScoredTask]) -> Metrics:
    return metrics_of(
        np.concatenate([task.scores for task in tasks]),
        np.concatenate([task.labels for task in tasks]),
        np.arange(len(tasks)).repeat([len(task.scores) for task in tasks]),
    )


def calls_of(network: NetworkTasks, scored: Collection[str]) -> Counter[str]:
    """Of its tasks that have records."""
    calls: Counter[str] = Counter()
    for task in network.tasks:
        if identity(task) in scored and task.calls > 0:
            calls[identity(task)] += task.calls
    return calls


def score_network(network: NetworkTasks, scored: Mapping[str, ScoredTask]) -> NetworkScore | None:
    """Over the tasks that have records; None if there are none."""
    if not (calls := calls_of(network, scored)):
        return None
    measured = [(count, scored[name]) for name, count in calls.items()]
    top1, top5, top10 = (top_k_score(measured, k) for k in TOPS)
    count = sum(identity(task) in calls and task.calls > 0 for task in network.tasks)
    return NetworkScore(top1, top5, top10, count, len(network.tasks))

"""From each task's winner, in whatever layouts, to a network whose buffers fit together."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tenset.measure.measurer import Measurer
from tenset.tuning.graph_tuner import tune_graph
from tenset.tuning.imported import Imported
from tenset.tuning.kernel_log import write_graph_log
from tenset.tuning.progress import Progress
from tenset.tuning.task_search import TaskSearch
from tenset.tuning.transforms import Transforms, lay_out
from tenset.tuning.winners import Choice, latency_of


class Layouts(NamedTuple):
    task_seconds: list[float]  # the mean over each task's calls
    transforms: int = 0
    transform_seconds: float = 0
    solver: str | None = None
    solver_seconds: float = 0
    graph_log: Path | None = None


def choose_layouts(
    imported: Imported,
    searches: Sequence[TaskSearch],
    winners: Sequence[Choice],
    solver: str | None,
    measurer: Measurer,
    log: Path | None,
    target: str,
    deadline: float,
    progress: Progress,
) -> tuple[Imported, list[Choice], Layouts]:
    """The network with its transforms, and its tasks' kernels. Without a solver, winners stay."""
    positions = {task.graph.digest: position for position, task in enumerate(imported.tasks)}
    owners = [positions[node.graph.digest] for node in imported.network.nodes]
    choices, transforms = [winners[owner] for owner in owners], Transforms(measurer)
    solver_seconds, graph_log = 0.0, None
    if solver:
        choices, solver, solver_seconds = tune_graph(
            imported, searches, winners, solver, measurer, transforms, deadline, progress
        )
        trials = [choice.trial for choice in choices if choice.trial]
        graph_log = log and write_graph_log(log, searches, trials, target)
    seconds: list[list[float]] = [[] for _ in winners]
    for owner, choice in zip(owners, choices, strict=True):
        seconds[owner].append(latency_of(choice))
    laid_out, kernels, count, total = lay_out(imported, choices, transforms)
    means = [*map(statistics.fmean, seconds)]
    return laid_out, kernels, Layouts(means, count, total, solver, solver_seconds, graph_log)

"""The page that compares cost models on networks' records."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from xml.etree.ElementTree import Element

import numpy as np

from tenset.learning.models.cost_model import CostModel
from tenset.learning.models.importance import importance_of
from tenset.learning.models.metrics import ScoredTask
from tenset.learning.models.network_scores import Evaluation, score_network
from tenset.records.catalog import NetworkTasks, identity
from tenset.report.charts import bar, score_plot
from tenset.report.markup import Content, document, note, section, table, tag
from tenset.report.wording import counted, duration

_DOTS, _WORST_TASKS, _FEATURES = 1200, 8, 12

Scored = Mapping[str, ScoredTask]


def models_page(
    models: Mapping[str, CostModel], networks: Sequence[NetworkTasks], evaluation: Evaluation
) -> bytes:
    """`models` go by their files' names."""
    scored = dict(zip(models, evaluation.scored, strict=True))
    tasks = evaluation.scored[0]
    networks = [network for network in networks if score_network(network, tasks)]
    records = sum(len(task.scores) for task in tasks.values())
    samples = [evaluation.samples[task] for task in tasks]

    def side_by_side(title: str, explanation: str, parts: Iterable[Content]) -> Element:
        panels = (
            tag("div", tag("h3", file), part) for file, part in zip(models, parts, strict=True)
        )
        return section(title, note(explanation), tag("div", *panels, class_="pair"))

    return document(
        "Cost models compared",
        tag("h1", "Cost models compared"),
        note(
            f"On {counted(records, 'record')} of {counted(len(tasks), 'task')}. Tasks without a "
            " successful record are left out."
        ),
        *(note(tag("code", file), f": {model.description}") for file, model in models.items()),
        section(
            "Top-k by network",
            note(
                "A network's latency with the best programs, over that with the best of each "
                "task's k top-ranked ones. 1 is perfect, and the best model's figure is bold."
            ),
            _top_k(scored, networks),
        ),
        side_by_side(
            "Predicted against measured",
            f"A dot is one of up to {_DOTS:,} records, red if it failed. A green dot is a task's "
            "first pick, which a perfect model would put at the top.",
            (_scatter(each, evaluation.names) for each in scored.values()),
        ),
        side_by_side(
            "The worst tasks",
            "Best and Pick are the latencies of the fastest program and of the model's first pick. "
            "Loss is what that adds to the whole network. Rank is where the model put the fastest.",
            (_worst(each, networks, evaluation.names) for each in scored.values()),
        ),
        side_by_side(
            "Features that matter",
            "Each feature in turn is shuffled among a task's programs. The more the scores move, "
            "the larger its share. statement0 and layout describe the statement with the most "
            "arithmetic, and a and b are its operands.",
            (_features(importance_of(model, samples)) for model in models.values()),
        ),
    )


def _top_k(scored: Mapping[str, Scored], networks: Sequence[NetworkTasks]) -> Element:
    figures = {  # [model, k]
        network.name: np.array(
            [score[:3] for tasks in scored.values() if (score := score_network(network, tasks))]
        )
        for network in networks
    }
    if len(figures) > 1:
        figures["mean"] = np.mean(list(figures.values()), axis=0)
    rows: list[Sequence[Content]] = []
    for name, grid in figures.items():
        for position, (file, values) in enumerate(zip(scored, grid, strict=True)):
            cells = (
                tag("b" if value == best and len(grid) > 1 else "span", f"{value:.3f}")
                for value, best in zip(values, grid.max(axis=0), strict=True)
            )
            rows.append(["" if position else name, file, bar(values[0], "good"), *cells])
    return table(["Network", "Model", "", "Top-1", "Top-5", "Top-10"], rows)


def _scatter(tasks: Scored, names: Mapping[str, str]) -> Element:
    scores = np.concatenate([task.scores for task in tasks.values()])
    labels = np.concatenate([task.labels for task in tasks.values()])
    plot, diagonal = score_plot("the model's score", scores.min(), scores.max())
    step = -(-len(scores) // _DOTS)
    dots = (
        plot.dot(x, y, 2, "good" if y else "failed", f"{y:.2f}")
        for x, y in zip(scores[::step], labels[::step], strict=True)
    )
    picks = (
        plot.dot(task.scores.max(), task.labels[task.scores.argmax()], 3, "speed", names[key])
        for key, task in tasks.items()
    )
    return plot.draw(tag("g", *dots, fill_opacity=0.3), tag("g", *picks), diagonal)


def _worst(tasks: Scored, networks: Sequence[NetworkTasks], names: Mapping[str, str]) -> Element:
    losses: dict[str, tuple[float, str]] = {}  # the largest share, and in which network
    for network in networks:
        calls_of = {identity(task): task.calls for task in network.tasks if identity(task) in tasks}
        ideal = sum(calls * tasks[key].latency_seconds.min() for key, calls in calls_of.items())
        for key, calls in calls_of.items():
            scores, latency_seconds = tasks[key]
            lost = latency_seconds[scores.argmax()] - latency_seconds.min()
            if calls and lost:
                losses[key] = max(losses.get(key, (0, "")), (calls * lost / ideal, network.name))
    rows = []
    for key in sorted(losses, key=losses.__getitem__, reverse=True)[:_WORST_TASKS]:
        (scores, latency_seconds), (share, name) = tasks[key], losses[key]
        picked = latency_seconds[scores.argmax()]
        rank = np.count_nonzero(scores >= scores[latency_seconds.argmin()])
        outcome = (duration(picked), f"{share:.1%}") if picked < np.inf else ("failed", "all")
        best = duration(latency_seconds.min())
        rows.append([f"{names[key]} in {name}", best, *outcome, f"{rank:,} of {len(scores):,}"])
    titles = ["Task", "Best", "Pick", "Loss", "Rank"]
    return table(titles, rows) if rows else note("Every first pick is its task's best program.")


def _features(shares: Mapping[str, float]) -> Element:
    if not shares:
        return note("This model's scores do not depend on the features.")
    largest = max(shares.values())
    rows: list[Sequence[Content]] = [
        [tag("code", name), bar(share / largest, "good"), f"{share:.1%}"]
        for name, share in islice(shares.items(), _FEATURES)
    ]
    return table(["Feature", "", "Share"], rows)

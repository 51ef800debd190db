"""A network's latency on any CPU, with nothing built or run: the cost model chooses each task's
program, as `tune --n-trials 0` would, and the analytical estimate gives its time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tenset.backend.targets import dots_of, resolve_target, with_dot_products
from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.frontend.importer import import_network
from tenset.frontend.network import Native, Network, all_actions, blocks_of
from tenset.frontend.nodes import has_quantized_nodes
from tenset.frontend.source import ModelSource
from tenset.learning.features.estimate.kernel import estimate_of
from tenset.learning.models.table import load_model, shipped_model_path
from tenset.measure.samples import Sampler, describe
from tenset.program.machine import Machine, machine_of
from tenset.program.processors import PROCESSORS
from tenset.program.target import Target
from tenset.program.task import Task
from tenset.tuning.imported import built_in_model, tasks_of, usable_tasks
from tenset.tuning.open_tasks import OpenTasks
from tenset.tuning.options import Shapes
from tenset.tuning.spread import effort_for
from tenset.tuning.task_search import TaskSearch

# The estimate is of an undisturbed core. These are the medians of measured over estimated times,
# for the shipped model's favourites among the shipped records; the last is of all of them.
_USUAL_SLOWDOWNS, _OTHER_SLOWDOWN = {"znver3": 1.26, "znver4": 1.03, "znver5": 1.25}, 1.16
# Measured over those times, from a quiet host to the 90th percentile; docs/estimates.md has the
# method. Kernels' errors partly cancel in a network.
_KERNEL_RANGE, _NETWORK_RANGE = (0.75, 1.9), (0.85, 1.4)
_UNMEASURED = 1.2  # by which both ends widen for another CPU: its clock and memory are guesses


class Span(NamedTuple):
    seconds: float
    least_seconds: float
    most_seconds: float


class TaskForecast(NamedTuple):
    task: Task
    call: Span | None  # None where the estimate cannot read the task's indices
    bound: str


@dataclass(frozen=True)
class Forecast:
    target: Target
    machine: Machine
    sizes: str  # of the inputs, if they were open
    has_paths: bool  # branches or loops
    left_out: list[str]  # algorithms that are no loop nests
    tasks: list[TaskForecast]
    total: Span

    @property
    def knows_cpu(self) -> bool:
        return self.machine.cpu in PROCESSORS


def forecast(
    name: str,
    target_text: str | None,
    threads: int,
    shapes: Shapes,
    batch_size: int | None,
    example: Path | None,
) -> Forecast:
    target = resolve_target(target_text, model="")
    if not zoo.is_file_name(name):
        model, shapes, batch_size = built_in_model(name, batch_size, shapes), {}, None
    elif Path(name).exists():
        model = ModelSource.of_file(Path(name), name).load()
    else:
        raise TensetError(f"{name}: no such file; name an ONNX file or a built-in network")
    target = with_dot_products(target) if has_quantized_nodes(model) else target
    network = import_network(model, name, shapes, batch_size, dots=dots_of(target))
    tasks, sizes = _tasks(network, name, example)
    machine, scorer = machine_of(target, threads), load_model(shipped_model_path())
    weight_bytes = network.weight_bytes
    widening = 1 if machine.cpu in _USUAL_SLOWDOWNS else _UNMEASURED
    slowdown = _USUAL_SLOWDOWNS.get(machine.cpu, _OTHER_SLOWDOWN)

    def span(seconds: float, ends: tuple[float, float]) -> Span:
        return Span(seconds, seconds * ends[0] / widening, seconds * ends[1] * widening)

    rows, work = [], sum(task.calls * task.graph.flops for task in tasks)
    for task in tasks:
        search = TaskSearch(0, task, machine, scorer, 0, (), weight_bytes)
        (program,) = search.favourites(1, effort_for(task, work))
        found = estimate_of(*task.paired(program), machine, weight_bytes)
        call = span(slowdown * found.seconds, _KERNEL_RANGE) if found else None
        rows.append(TaskForecast(task, call, found.bound if found else ""))
    total = sum(row.task.calls * row.call.seconds for row in rows if row.call)
    actions = [*all_actions(network.actions)]
    has_paths = any(map(blocks_of, actions))
    left_out = sorted({each.name for each in actions if isinstance(each, Native)})
    return Forecast(target, machine, sizes, has_paths, left_out, rows, span(total, _NETWORK_RANGE))


def _tasks(network: Network, name: str, example: Path | None) -> tuple[Sequence[Task], str]:
    """Of one run."""
    if network.is_fixed:
        return usable_tasks(network, tasks_of(network)), ""
    sampler = Sampler(network, lambda inputs: True)
    if not (samples := [sampler.example(example)] if example else sampler.chosen({})):
        raise TensetError(
            f"{name}: takes none of the random inputs that were tried; "
            "give real ones with --example-input"
        )
    inputs = samples[0].inputs
    return OpenTasks(network, [inputs]).tasks, describe(network, inputs)

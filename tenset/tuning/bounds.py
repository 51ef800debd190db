"""What bounds each of a library's kernels, and its time at the peak, for `bench --profile`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tenset.learning.features.estimate import kernel as for_cpus
from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.program.open_graph import at_sizes
from tenset.program.steps import Steps
from tenset.runtime.manifest import Bounds
from tenset.search.gpu import estimate as for_gpus
from tenset.tuning.choose import Chosen
from tenset.tuning.open_tasks import is_regular

# A kernel's name and program, and its graph in each call of the main input, with their count.
_Kernel = tuple[str, ComputeGraph, Steps, list[tuple[ComputeGraph, int]]]


def bounds_of(chosen: Chosen, machine: Machine) -> Bounds:
    """Tasks of one name are one row of a profile, whose bound is that of the slowest."""
    imported, whole = chosen.imported, machine if machine.gpu else replace(machine, cores=1)
    physics = for_gpus if machine.gpu else for_cpus
    slowest: dict[str, tuple[float, str]] = {}
    peaks: dict[str, float] = defaultdict(float)
    for name, graph, steps, calls in _kernels(chosen):
        if estimate := physics.estimate_of(graph, steps, machine, imported.weight_bytes):
            slowest[name] = max(slowest.get(name, (0, "")), estimate[:2])
            for called, count in calls:
                peaks[name] += count * physics.peak_seconds(called, whole, imported.weight_bytes)
    has_inputs = imported.network.is_fixed or imported.samples
    return Bounds(
        machine.gpu.card if machine.gpu else machine.processor.name,
        tuple(array.shape for array in imported.inputs) if has_inputs else (),
        {name: (bound, float(f"{peaks[name]:.4g}")) for name, (_, bound) in slowest.items()},
    )


def _kernels(chosen: Chosen) -> Iterator[_Kernel]:
    if not (search := chosen.searched.open_search):
        for task, winner in zip(chosen.imported.tasks, chosen.winners, strict=True):
            yield task.name, winner.kernel.graph, winner.program.steps, [(task.graph, task.calls)]
        return
    for graph, points in search.tasks.points.items():
        for point in points[:1]:
            own = search.of(search.tasks.main_point(graph))  # a decoder's step, and not its prompt
            counts = search.tasks.main_calls[graph].items()
            calls = [(at_sizes(graph, x), count) for x, count in counts if is_regular(graph, x)]
            yield point.task.name, *own.task.paired(next(search.ranked(own)).program), calls

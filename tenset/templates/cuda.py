"""A network's templates for a GPU. Each is one of the sketches, with its knobs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tenset.program.graph import ComputeGraph
from tenset.program.index import Index
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.program.operators.matrix import MATRIX
from tenset.program.task import DIRECT, Program, Task
from tenset.search.gpu.rules import GPU_RULES
from tenset.search.gpu.sketch import GpuSketch
from tenset.search.writer import Writer
from tenset.templates.knobs import Listed
from tenset.templates.space import ConfigSpace, Instance, Template
from tenset.templates.tiled import tensor_argument


def cuda_template(task: Task, machine: Machine) -> Template | None:
    """Tiles for a product of matrices, and rows for several reductions, or for one along the last
    axis of its input. All else is direct."""
    graph = task.graph
    rule = "tiles" if MATRIX in task.variants else "rows" if _has_rows(graph) else "direct"
    variant = MATRIX if rule == "tiles" else DIRECT
    if not (sketch := GPU_RULES[rule](task.variants[variant], machine)):
        rule, variant, sketch = "direct", DIRECT, GPU_RULES["direct"](graph, machine)
    if not (sketch and sketch.knobs):
        return None
    space = ConfigSpace({name: Listed(options) for name, options in sketch.knobs.items()})
    arguments = [tensor_argument(stage, stage.shape) for stage in graph.inputs]
    write = _Schedule(variant, task.variants[variant], sketch)
    return Template(f"{rule}.cuda", arguments, {"task": graph.digest}, space, write)


def _has_rows(graph: ComputeGraph) -> bool:
    reductions = [stage for stage in graph.stages if stage.reduce_axes]
    is_along_last = any(
        load.indices and Index.of(stage.reduce_axes[-1]) == load.indices[-1]
        for stage in reductions
        if not contraction_of(stage)
        for load in stage.loads
    )
    return len(reductions) > 1 or is_along_last


@dataclass(frozen=True)
class _Schedule:
    variant: str
    graph: ComputeGraph
    sketch: GpuSketch

    def __call__(self, values: Mapping[str, Any]) -> Instance:
        self.sketch.write(writer := Writer(self.graph), values)
        return Instance(Program(self.variant, tuple(writer.steps)), self.graph)

"""Limits on a sketch's choices, for programs that must also serve other sizes than their own."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tenset.backend.storage import layout_in, plan_buffers
from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.program.nest import loop_nest
from tenset.program.operators.attention import attention_of
from tenset.program.operators.contraction import contraction_of
from tenset.program.steps import Steps
from tenset.program.task import Task


def _is_shared_evenly(block: int, tiles: int, cores: int) -> bool:
    blocks = -(-tiles // block)
    return blocks % cores == 0 or blocks >= 4 * cores


# With few rows, the threads must share out the columns, and each panel must meet all rows while it
# is in the cache. With many, blocks of rows must come first. These choices do both.
_WIDE: dict[str, Callable[[Any, Any, int], bool]] = {
    "column_block": _is_shared_evenly,
    "row_block": lambda block, tiles, cores: block == tiles,
    "columns_first": lambda option, *_: not option,
    "by_columns": lambda option, *_: option,
}

# Attention's scores grow with the square of the length. Where no running softmax fits, short bands
# of rows keep them in the cache, and all of those bands read one transposed copy of the keys.
_BAND_ROWS = 6, 16
_CHAINED: dict[str, Callable[[Any, list[int]], bool]] = {
    "banded": lambda option, _: option,
    "band_axis": lambda option, row_axes: option in row_axes,
    "band": lambda option, _: _BAND_ROWS[0] <= option <= _BAND_ROWS[1],
    "operand.place": lambda option, _: option == "root",
}


class Panels(NamedTuple):
    """How a program wants the weights of its products."""

    layouts: tuple[Hashable, ...]
    recipes: tuple[str, ...]  # of all its weights
    width: int  # of a tile


def panels_of(graph: ComputeGraph, steps: Steps) -> Panels:
    buffers = plan_buffers(loop_nest(graph, steps))
    summed = {name for stage in graph.stages if stage.reduce_axes for name in stage.producers}
    weights = [
        (x, buffers[x.name].packing) for x in graph.inputs if x.is_weight and x.name in summed
    ]
    widths = [packing.axes[-1].extent for _, packing in weights if packing and packing.axes]
    layouts = tuple(layout_in(*each) for each in weights)
    return Panels(layouts, _recipes(graph), widths[0] if widths else 0)


def _recipes(graph: ComputeGraph) -> tuple[str, ...]:
    return tuple(stage.recipe for stage in graph.inputs if stage.recipe)


class Narrowing:
    """For a task of a graph with open sizes. A call of it keeps the options that are left."""

    def __init__(
        self, task: Task, machine: Machine, is_open: bool, panels: Panels | None = None
    ) -> None:
        self._task, self._cores, self._is_open, self._panels = task, machine.cores, is_open, panels
        self._least_width = 0
        product, self._has_wide_weights = contraction_of(task.graph.main_stage), False
        if product and is_open:
            data, weight = (task.graph.by_name[load.tensor] for load in product[1:])
            self._has_wide_weights = weight.is_weight and weight.size > 2 * data.size
            # With one row, a panel of one vector is a single sum, which waits for each term.
            lanes, columns = machine.lanes_of(task.graph.precision), product.stage.shape[-1]
            if self._has_wide_weights and columns >= 2 * lanes * machine.cores:
                self._least_width = lanes + 1
        products = [*filter(None, map(contraction_of, task.graph.stages))]
        self._row_axes = None  # of the last of several products
        has_weights = any(task.graph.by_name[each.second.tensor].is_weight for each in products)
        if is_open and len(products) > 1 and not has_weights:
            self._row_axes = [*map(products[-1].stage.axes.index, products[-1].row_axes)]
        elif (
            is_open
            and product
            and [x.reducer for x in task.graph.stages if x.reducer][1:] == ["max", "sum"]
        ):
            self._row_axes = [len(task.graph.output.axes) - 2]
        self._runs_softmax = is_open and attention_of(task.graph) is not None
        self._kept: dict[Hashable, Sequence[Any]] = {}

    def __call__(self, name: str, options: Sequence[Any]) -> Sequence[Any]:
        if (key := (name, options)) not in self._kept:
            kept = [option for option in options if self._allows(name, option, options)]
            self._kept[key] = kept or options
        return self._kept[key]

    def _allows(self, name: str, option: Any, options: Sequence[Any]) -> bool:
        if name.endswith("parallel"):  # the library leaves the threads out where a call is small
            return option or not self._is_open
        if self._row_axes is not None and name in _CHAINED:
            return _CHAINED[name](option, self._row_axes)
        if self._has_wide_weights and name in _WIDE:
            return _WIDE[name](option, max(options), self._cores)
        if name == "sketch" and self._runs_softmax:
            return option[1] == "attention"
        if name == "sketch" and self._panels:
            return _recipes(self._task.variants[option[0]]) == self._panels.recipes
        if name == "tile":
            width = option[1]
            return width == self._panels.width if self._panels else width >= self._least_width
        return True

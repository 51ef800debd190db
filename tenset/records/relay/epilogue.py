"""The elementwise stages that Relay fused around an operator.

Steps show how many there are and where their operands come in, and not what they compute. So each
gets the operation that is usual in its place.
"""

import math
from collections.abc import Sequence

from tenset.program.expression import Constant, Expression, apply
from tenset.program.graph import ComputeGraph, Stage, compute, label, placeholder, unique_name
from tenset.program.index import Index
from tenset.records.relay.window import Shape, numbered_axes

# What a stage is, in an outline. A stage that every program inlines is also elementwise.
INPUT, REDUCTION, ELEMENTWISE, INLINED = "PREI"

# Runs of stages with no operand of their own, by length. A number is a constant's stage. Otherwise
# an operation is followed by what it reads: 0 is the run's input, 1 its first stage, and so on.
_Run = Sequence[float | tuple]
_HARD_SIGMOID: _Run = [3.0, ("add", 0, 1), ("clip", 2), 6.0, ("div", 3, 4)]
_RUNS: dict[int, _Run] = {
    2: [("sigmoid", 0), ("mul", 0, 1)],
    3: [("clip", 0), ("clip", 1), ("tanh", 2)],
    5: _HARD_SIGMOID,
    6: [*_HARD_SIGMOID, ("mul", 0, 5)],
    8: [0.5, 0.5**0.5, ("mul", 0, 2), ("erf", 3), 0.5, ("mul", 4, 5), ("add", 1, 6), ("mul", 0, 7)],
}
_SCALE: _Run = [0.125, ("mul", 0, 1)]
_NAMES = {"mul": "T_multiply", "div": "T_divide", "clip": "compute"}


def is_operand(shape: Shape, output: Shape) -> bool:
    """One that does not broadcast may still be the bias of channels that come first."""
    return _broadcasts(shape, output) or shape == output[1:2]


def _broadcasts(operand: Shape, output: Shape) -> bool:
    pairs = zip(reversed(operand), reversed(output), strict=False)
    return len(operand) <= len(output) and all(size in (1, full) for size, full in pairs)


def fused(
    core: Sequence[Stage], before: str, after: str, operands: Sequence[Shape]
) -> ComputeGraph | None:
    """`before` and `after` outline the stages around the core, whose inputs have these shapes."""
    output = core[-1].shape
    if REDUCTION in before + after or not all(is_operand(shape, output) for shape in operands):
        return None
    stages: list[Stage] = []
    taken = [stage.name for stage in core]
    shapes = list(operands)

    def name_for(name: str) -> str:
        taken.append(unique_name(name, taken))
        return taken[-1]

    def add(operation: float | str, *sources: Stage) -> Stage:
        if isinstance(operation, float):
            stages.append(Stage(name_for("compile_engine_const"), (), body=Constant(operation)))
        else:
            name = name_for(_NAMES.get(operation, f"T_{operation}"))
            stages.append(_elementwise(name, operation, sources, output))
        return stages[-1]

    def add_input() -> Stage:
        stages.append(placeholder(name_for("operand"), shapes.pop(0)))
        return stages[-1]

    early: list[Stage] = []  # computed before the core, and waiting for a stage to read them
    for kind in before:
        if kind == INPUT:
            early.append(add_input())
        else:
            sources, early = early[-2:], early[:-2]
            early.append(add("add" if sources[1:] else "relu", *sources) if sources else add(0.5))
    stages += core
    value, waiting = core[-1], list[Stage]()
    while after:
        run = after.split(INPUT)[0]
        if not run:
            waiting.append(add_input())
            is_expanded = after[1:3] in (INLINED * 2, INLINED + ELEMENTWISE)
            if len(waiting[-1].shape) == 1 and len(output) > 3 and is_expanded:
                waiting[-1], after = add("expand_dims", waiting[-1]), after[1:]
        elif waiting:
            is_scale = (
                after[1:2] == INPUT and max(waiting[-1].size, math.prod(shapes[0])) < value.size
            )
            value = add("mul" if is_scale else "add", value, waiting.pop())
        elif early:
            value = add("add", early.pop(), value)
        elif len(run) in _RUNS and set(run[:-1]) == {INLINED}:
            is_scaled = len(run) == 2 and len(output) == 3 and label(value.name) == "compute"
            made = [value]
            for step in _SCALE if is_scaled else _RUNS[len(run)]:
                operation, *reads = step if isinstance(step, tuple) else (step,)
                made.append(add(operation, *(made[read] for read in reads)))
            value, after = made[-1], after[len(run) - 1 :]
        else:
            value = add("relu", value)
        after = after[1:]
    if early or waiting:
        return None
    return ComputeGraph(tuple(stages), (*(s.name for s in stages if not s.body), value.name))


def _elementwise(name: str, operation: str, sources: Sequence[Stage], output: Shape) -> Stage:
    def element(*at: Index) -> Expression:
        values = []
        for source in sources:
            shape = source.shape
            first = len(output) - len(shape) if _broadcasts(shape, output) else 1
            values.append(source(*(i % size for i, size in zip(at[first:], shape, strict=False))))
        if operation == "expand_dims":
            return values[0]
        if operation == "relu":
            return apply("max", values[0], 0)
        if operation == "clip":
            return apply("max", apply("min", values[0], 6), 0)
        return apply(operation, *values)

    return compute(name, output, element, numbered_axes(len(output)))

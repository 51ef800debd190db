"""A compute graph: tensors defined element by element, with no word about loops."""

from __future__ import annotations

import hashlib
import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tenset.program.dots import DOTS, GROUP
from tenset.program.dtype import FLOAT32, FLOAT64, DType
from tenset.program.expression import (
    Expression,
    Load,
    Operation,
    dots_added,
    loads,
    mapped,
    rewrite,
    unwidened,
    walk,
)
from tenset.program.index import Index, Variable
from tenset.program.size import Symbol, as_size, is_open, magnitude, symbols_of

REDUCERS = {"sum": "add", "max": "max", "min": "min", "prod": "mul"}
# A float32 sum of more terms, one after another, would drift: by 1e-4 here, if they are all equal.
LONG_SUM = 8192


@dataclass(frozen=True)
class Stage:
    """One tensor. Without a body it is a placeholder: an input of the graph.

    Names are unique in a graph, and variables' names in a stage. Where the source repeats a name,
    "#2" and so on is added, and `label` drops it again.
    """

    name: str
    axes: tuple[Variable, ...]
    dtype: DType = FLOAT32  # a reduction accumulates in it, whatever the types that it loads
    body: Expression | None = None
    reduce_axes: tuple[Variable, ...] = ()
    reducer: str = ""  # a key of REDUCERS, where there are axes to reduce
    is_weight: bool = False  # a placeholder known at compile time, whose layout is ours to choose
    recipe: str = ""  # how a variant derives this argument from the one in the task's own graph
    routine: str = ""  # an algorithm of routines.py, which stands in for the body

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def iterations(self) -> int:
        return self.size * math.prod(axis.extent for axis in self.reduce_axes)

    @cached_property
    def loads(self) -> list[Load]:
        return loads(self.body) if self.body else []

    @cached_property
    def producers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(load.tensor for load in self.loads))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        indices = (x for x in walk(self.body) if isinstance(x, Index)) if self.body else ()
        extents = (axis.extent for axis in self.axes + self.reduce_axes)
        return symbols_of(*extents, *(size for index in indices for size in index.sizes))

    def with_sizes(
        self, new: Callable[[int], int], on_load: Callable[[Load], Expression] = lambda load: load
    ) -> Stage:
        """With `new` of each of its sizes."""
        axes, reduce_axes = (
            tuple(Variable(axis.name, new(axis.extent)) for axis in each)
            for each in (self.axes, self.reduce_axes)
        )
        body = self.body and mapped(self.body, lambda index: index.with_sizes(new), on_load)
        return replace(self, axes=axes, reduce_axes=reduce_axes, body=body)

    def __call__(self, *indices: Expression | int) -> Load:
        """A load of one element."""
        exact = (Index.of(i) if isinstance(i, int) else i for i in indices)
        return Load(self.name, tuple(exact), self.dtype)


def label(name: str) -> str:
    return name.partition("#")[0]


def unique_name(name: str, taken: Iterable[str]) -> str:
    used = set(taken)
    return next(
        candidate
        for count in range(1, len(used) + 2)
        if (candidate := name if count == 1 else f"{label(name)}#{count}") not in used
    )


def _axes(shape: Sequence[int], names: str, prefix: str) -> tuple[Variable, ...]:
    chosen = names.split() or [f"{prefix}{position}" for position in range(len(shape))]
    return tuple(Variable(name, as_size(size)) for name, size in zip(chosen, shape, strict=True))


def placeholder(
    name: str, shape: Sequence[int], dtype: str = "float32", is_weight: bool = False
) -> Stage:
    return Stage(name, _axes(shape, "", "i"), DType(dtype), is_weight=is_weight)


def compute(
    name: str,
    shape: Sequence[int],
    element: Callable[..., Expression],
    axes: str = "",
    over: Sequence[int] = (),
    reduce_axes: str = "",
    reducer: str = "sum",
) -> Stage:
    """A stage from a function of its indices, followed by those of the extents in `over`.

    compute("c", (m, n), lambda i, j, k: a(i, k) * b(k, j), "i j", over=(depth,))
    """
    spatial, reduced = _axes(shape, axes, "i"), _axes(over, reduce_axes, "k")
    body = element(*map(Index.of, spatial + reduced))
    return Stage(name, spatial, body.dtype, body, reduced, reducer if reduced else "")


def inline(expression: Expression, producers: Mapping[str, Stage]) -> Expression:
    """Replace each load of one of `producers` by that stage's body, as deep as they go."""

    def expand(load: Load) -> Expression:
        stage = producers.get(load.tensor)
        if stage is None or stage.body is None:
            return load
        indices = [index for index in load.indices if isinstance(index, Index)]
        return rewrite(stage.body, dict(zip(stage.axes, indices, strict=True)), expand)

    return rewrite(expression, {}, expand)


@dataclass(frozen=True)
class ComputeGraph:
    stages: tuple[Stage, ...]  # producers first; steps number them in this order
    arguments: tuple[str, ...]  # a kernel's parameters: the placeholders, then the outputs
    task_flops: int = 0  # of the task's own graph, where this is a variant that does other work

    @staticmethod
    def of(stages: Iterable[Stage], arguments: Sequence[str], task_flops: int = 0) -> ComputeGraph:
        """Sorts the stages, and drops those that no argument needs."""
        by_name = {stage.name: stage for stage in stages}
        order = ansor_order({name: stage.producers for name, stage in by_name.items()}, arguments)
        return ComputeGraph(tuple(by_name[name] for name in order), tuple(arguments), task_flops)

    @cached_property
    def by_name(self) -> dict[str, Stage]:
        return {stage.name: stage for stage in self.stages}

    @property
    def inputs(self) -> list[Stage]:
        return [self.by_name[name] for name in self.arguments if not self.by_name[name].body]

    @property
    def output(self) -> Stage:
        return self.by_name[self.arguments[-1]]

    def consumers(self, name: str) -> list[Stage]:
        return [stage for stage in self.stages if name in stage.producers]

    @cached_property
    def main_stage(self) -> Stage:
        """The reduction with the most iterations, else the output."""
        reductions = [stage for stage in self.stages if stage.reduce_axes]
        return max(reductions, key=lambda stage: magnitude(stage.iterations), default=self.output)

    @cached_property
    def precision(self) -> DType:
        """The float type that it works in. A float32 graph may pass through float64, for a mean."""
        reads_doubles = any(stage.dtype == FLOAT64 for stage in self.inputs)
        return FLOAT64 if reads_doubles and self.output.dtype == FLOAT64 else FLOAT32

    @cached_property
    def flops(self) -> int:
        """The task's arithmetic. All variants report the same, so their GFLOPS compare."""
        if any(is_open(stage.iterations) for stage in self.stages):
            return 0
        return self.task_flops or round(
            sum(
                stage.iterations
                * (count_flops(stage.body, self.precision) + bool(stage.reduce_axes))
                for stage in self.stages
                if stage.body
            )
        )

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def digest(self) -> str:
        """A hash of the computation that ignores names."""
        numbers = {stage.name: f"t{number}" for number, stage in enumerate(self.stages)}
        lines = [str([numbers[name] for name in self.arguments])]
        for stage in self.stages:
            axes = stage.axes + stage.reduce_axes
            renamed = {a: Index.of(Variable(f"v{n}", a.extent)) for n, a in enumerate(axes)}
            body = stage.body and rewrite(
                stage.body, renamed, lambda load: replace(load, tensor=numbers[load.tensor])
            )
            lines.append(
                f"{[axis.extent for axis in axes]} {len(stage.axes)} {stage.dtype} "
                f"{stage.reducer} {stage.is_weight} {stage.recipe} {stage.routine}{_exact(body)}"
            )
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]

    def __str__(self) -> str:
        return "\n".join(_describe(stage) for stage in self.stages)


def _exact(expression: Expression | None) -> str:
    """Unlike `str`, this keeps every digit of a constant, and its type."""
    if isinstance(expression, Load):
        return f"{expression.tensor}[{','.join(map(_exact, expression.indices))}]"
    if isinstance(expression, Operation):
        return f"{expression.name}.{expression.dtype}({','.join(map(_exact, expression.operands))})"
    if expression is None or isinstance(expression, Index):
        return str(expression)
    return f"{float(expression.value)!r}.{expression.dtype}"


def _describe(stage: Stage) -> str:
    if stage.body is None:
        return f"{stage.name} = {'weight' if stage.is_weight else 'input'} {list(stage.shape)}"
    head = f"{stage.name}[{', '.join(f'{a.name}<{a.extent}' for a in stage.axes)}]"
    if stage.routine:
        return f"{head} = {stage.routine} along {stage.axes[1].name} of {stage.producers[0]}"
    if not stage.reduce_axes:
        return f"{head} = {stage.body}"
    over = ", ".join(f"{axis.name}<{axis.extent}" for axis in stage.reduce_axes)
    return f"{head} = {stage.reducer} over {over} of {stage.body}"


def count_flops(expression: Expression, precision: DType = FLOAT32) -> float:
    """Floating-point operations for one element. A `pick` counts as the mean of its choices.

    Widening a half is part of its load, and float64 counts only where it is the graph's precision.
    Of integer arithmetic, only products of bytes count.
    """
    if not isinstance(expression, Operation):
        return 0
    counts = [count_flops(operand, precision) for operand in expression.operands]
    if expression.name == "pick":
        return sum(counts[1:]) / len(counts[1:])
    if expression.name in ("select", "if"):
        return max(counts)
    if expression.name in DOTS:
        return sum(counts) + 2 * GROUP - 1
    if expression.name == "add" and dots_added(expression)[1]:
        return sum(counts) + 1
    if expression.name == "mul" and is_narrow_product(expression):
        return sum(counts) + 1
    is_load = expression.operands[0].dtype.is_half
    return sum(counts) + (expression.dtype in (FLOAT32, precision) and not is_load)


def is_narrow_product(product: Operation) -> bool:
    """Whether its operands are loads of integers that it widens."""
    narrow = [each for x in product.operands if (each := unwidened(x)) is not x]
    return product.dtype.is_integer and [type(each) for each in narrow] == [Load, Load]


def uses(expression: Expression, *names: str) -> bool:
    return any(isinstance(node, Operation) and node.name in names for node in walk(expression))


def ansor_order(producers: Mapping[str, Sequence[str]], arguments: Sequence[str]) -> list[str]:
    """Of the stages whose producers are done, the one that a depth-first walk met last is next."""
    met: dict[str, int] = {}
    stack = list(arguments)
    while stack:
        if (name := stack.pop()) not in met:
            met[name] = len(met)
            stack.extend(producers[name])
    waiting = {name: len(producers[name]) for name in met}
    consumers: dict[str, list[str]] = {name: [] for name in met}
    for name in met:
        for producer in producers[name]:
            consumers[producer].append(name)
    ready = sorted((-met[name], name) for name in met if not waiting[name])
    order = []
    while ready:
        _, name = heapq.heappop(ready)
        order.append(name)
        for consumer in consumers[name]:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heapq.heappush(ready, (-met[consumer], consumer))
    return order

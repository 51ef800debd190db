"""Collects the stages of a whole network, before they are grouped into compute graphs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Literal

import numpy as np

from tenset.frontend.tensor import Shape, Tensor, Window, broadcast_shape, is_affine, put
from tenset.program.dtype import HALVES, DType
from tenset.program.evaluate import evaluate_stage
from tenset.program.expression import Expression, Load, cast, walk
from tenset.program.graph import Stage, compute
from tenset.program.index import Index, nonlinear_count
from tenset.program.replay import identity_of
from tenset.program.routines import routine_stage
from tenset.system.memory import forget_file_pages

# "map" has no reduction. "pad" feeds one "window": a convolution, a pool, or another reduction
# that keeps the last axis. "row" reduces the axes that are last in memory. A "routine" is alone.
Kind = Literal["map", "pad", "window", "matmul", "row", "routine"]
Element = Callable[..., Expression]
_MAX_VIEW_DIVISIONS = 32  # each reshape of a transposed view multiplies them


@dataclass(frozen=True)
class Draft:
    """A stage that writes a buffer of its own, and whose loads name windows."""

    buffer: str
    stage: Stage
    kind: Kind
    error: str = ""
    origin: str = ""  # the ONNX node that it is part of

    @cached_property
    def reads(self) -> list[tuple[str, Load]]:
        """Each load, repeats included, after its buffer."""
        assert self.stage.body
        return [
            (Window.of(node).buffer, node)
            for node in walk(self.stage.body)
            if isinstance(node, Load)
        ]


class Builder:
    def __init__(self, port_names: Iterable[str]) -> None:
        self.drafts: dict[str, Draft] = {}  # by buffer, producers first
        self.constants: dict[str, np.ndarray] = {}
        self.index_limits: dict[str, int] = {}
        self.origin = ""  # the ONNX node in hand
        self._taken = set(port_names)
        self._inputs_behind: dict[str, frozenset[str]] = {}
        self._numbers = count()
        self._ages: dict[str, int] = {}
        self._results: dict[Stage, Tensor] = {}

    def _new_buffer(self, name: str) -> str:
        return next(
            buffer for number in self._numbers if (buffer := f"{name}.{number}") not in self._taken
        )

    def constant(self, value: object, dtype: str | None = None) -> Tensor:
        """NumPy knows bfloat16 here, as `onnx` has taught it."""
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype, order="C")
        if (name := array.dtype.name) in HALVES:
            array = array.view(DType(name).storage)
        tensor = Tensor.of(self._new_buffer("constant"), array.shape, name, array)
        self.constants[tensor.window.buffer] = array
        return tensor

    def add(self, stage: Stage, kind: Kind, fold: bool = True) -> Tensor:
        """Its result. Folding computes stages of constants now, and repeated stages once."""
        assert stage.body
        result = Tensor.of(self._new_buffer(stage.name), stage.shape, stage.dtype)
        draft = Draft(result.window.buffer, stage, kind, origin=self.origin)
        if fold and all(b in self.constants for b, _ in draft.reads):
            arrays = {
                load.tensor: self.constants[buffer].reshape(Window.of(load).shape)
                for buffer, load in draft.reads
            }
            values = evaluate_stage(stage, arrays)
            forget_file_pages(*arrays.values())
            return self.constant(values.view(stage.dtype))
        shared = fold and kind in ("map", "row")
        if shared and self._results.setdefault(stage, result) is not result:
            return self._results[stage]
        self._ages[draft.buffer] = len(self.drafts)
        self.drafts[draft.buffer] = draft
        return result

    def compute(
        self,
        name: str,
        shape: Shape,
        element: Element,
        order: Sequence[int] = (),
        over: Shape = (),
        reducer: str = "sum",
        kind: Kind = "map",
        fold: bool = True,
    ) -> Tensor:
        """A tensor from a function of its ONNX indices, stored in `order` without unit axes."""
        stored = [axis for axis in order or range(len(shape)) if shape[axis] != 1]
        sizes = [shape[axis] for axis in stored] or [1]

        def stored_element(*at: Index) -> Expression:
            given = dict(zip(stored, at, strict=False))
            return element(*(given.get(a, Index()) for a in range(len(shape))), *at[len(sizes) :])

        stage = compute(name, sizes, stored_element, over=over, reducer=reducer)
        if 0 in shape:
            return self.constant(np.zeros(shape, stage.dtype))
        if 0 in over:
            return self.constant(identity_of(stage).value, stage.dtype).broadcast(shape)
        return self.add(stage, kind, fold=fold).view(
            shape, lambda *at: [at[axis] for axis in stored] or [Index()]
        )

    def leading(self, tensors: Sequence[Tensor]) -> Tensor:
        """The operand whose order a result inherits: the largest, and then the latest."""
        return max(
            tensors,
            key=lambda tensor: (
                not tensor.is_constant,
                math.prod(axis.extent for axis in tensor.offset.variables),
                self._ages.get(tensor.window.buffer, -1),
            ),
        )

    def map(self, name: str, function: Element, *operands: Tensor) -> Tensor:
        """An elementwise function of operands that broadcast."""
        shape = broadcast_shape(*(operand.shape for operand in operands))
        views = [operand.broadcast(shape) for operand in operands]
        return self.compute(
            name,
            shape,
            lambda *at: function(*(view(*at) for view in views)),
            self.leading(views).order,
        )

    def copy(self, x: Tensor, order: Sequence[int] = ()) -> Tensor:
        result = self.compute("copy", x.shape, lambda *at: cast(x(*at), DType(x.stored)), order)
        return replace(result, declared=x.declared)

    def widened(self, x: Tensor) -> Tensor:
        """`x` in a buffer of its `dtype`."""
        return replace(self.compute("widened", x.shape, x), declared=x.declared) if x.is_half else x

    def dense(self, x: Tensor) -> Tensor:
        return x if x.is_dense else self.copy(x, x.order)

    def affine(self, x: Tensor, order: Sequence[int] = ()) -> Tensor:
        """`x`, copied if its loads would divide."""
        return x if is_affine(*x.indices) else self.copy(x, order)

    def simple(self, x: Tensor) -> Tensor:
        """`x`, copied if views upon views have made its indices long."""
        return x if sum(map(nonlinear_count, x.indices)) <= _MAX_VIEW_DIVISIONS else self.copy(x)

    def routine(self, name: str, x: Tensor, axis: int, count: int) -> Tensor:
        """The first `count` results along `axis` of an algorithm in program/routines.py."""
        x = self.dense(self.widened(x))
        stored, position = x.transpose(x.order), x.order.index(axis)
        outer, inner = math.prod(stored.shape[:position]), math.prod(stored.shape[position + 1 :])
        source = Window(x.window.buffer, (outer, x.shape[axis], inner))
        stage = routine_stage(name, source.name, x.dtype, (outer, count, inner))
        result = (
            self.add(stage, "routine") if stage.size else self.constant(np.zeros(0, stage.dtype))
        )
        result = result.reshape(put(stored.shape, position, count))
        return result.transpose([x.order.index(each) for each in range(x.rank)])

    def reduce(
        self,
        name: str,
        x: Tensor,
        axes: Iterable[int],
        reducer: str = "sum",
        term: Element | None = None,
    ) -> Tensor:
        """Of `term` of each element. The reduced axes stay, with length 1."""
        chosen = {axis for axis in axes if x.shape[axis] != 1}
        if not chosen:
            return self.map("term", term, x) if term else x
        x = self.affine(x, x.order)
        stored = [axis for axis in x.order if x.shape[axis] != 1]
        reduced = [axis for axis in stored if axis in chosen]

        def element(*at: Index) -> Expression:
            inner = dict(zip(reduced, at[x.rank :], strict=True))
            value = x(*(inner.get(axis, at[axis]) for axis in range(x.rank)))
            return term(value) if term else value

        return self.compute(
            name,
            tuple(1 if axis in chosen else size for axis, size in enumerate(x.shape)),
            element,
            x.order,
            tuple(x.shape[axis] for axis in reduced),
            reducer,
            "row" if stored[-len(reduced) :] == reduced else "window",
        )

    def require_zero(self, flags: Tensor, error: str) -> None:
        """End the run with `error` unless all of these int32 flags are 0."""
        buffer = self.reduce("check", flags, range(flags.rank), "max").window.buffer
        if buffer in self.drafts:
            self.drafts[buffer] = replace(self.drafts[buffer], error=error)

    def inputs_behind(self, x: Tensor) -> list[str]:
        """The network's inputs on which `x` depends."""
        seen, stack = set(), [x.window.buffer]
        while stack:
            if (buffer := stack.pop()) not in seen:
                seen.add(buffer)
                if buffer in self._inputs_behind:
                    seen |= self._inputs_behind[buffer]
                elif buffer in self.drafts:
                    stack.extend(source for source, _ in self.drafts[buffer].reads)
        found = self._inputs_behind[x.window.buffer] = frozenset(seen & self._taken)
        return sorted(found)

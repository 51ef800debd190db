"""Run a compute graph with NumPy and no schedule: the answer that kernels are held to."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from tenset.program.dots import DOTS
from tenset.program.dtype import DType
from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    dots_added,
    ordered_operands,
    rewrite,
    variables,
)
from tenset.program.graph import LONG_SUM, ComputeGraph, Stage, uses
from tenset.program.index import Index, Variable, flatten
from tenset.program.operations import OPERATIONS
from tenset.program.replay import identity_of
from tenset.program.routines import ROUTINES

_CHUNK_ELEMENTS = 1 << 22
Tensors = Mapping[str, np.ndarray]


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _cast(values: np.ndarray, source: DType, dtype: DType) -> np.ndarray:
    if source.is_float and dtype.is_integer:
        lowest = float(dtype.range[0])
        values = np.where(np.abs(values) < np.float64(-lowest), values, np.float64(lowest))
    return dtype.to_storage(source.from_storage(values))


def _special(name: str, x: Any) -> Any:
    import scipy.special  # slow to import, and most workers never need it

    return getattr(scipy.special, name)(x)


def _extreme(beats: np.ufunc, a: Any, b: Any) -> Any:
    """Of 0 and -0, the second, as in kernels."""
    return np.where(beats(a, b) | (a != a), a, b)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in OPERATIONS if hasattr(np, name)},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "mod": np.fmod,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "min": partial(_extreme, np.less),
    "max": partial(_extreme, np.greater),
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "nearest": np.rint,
    **{name: dot.evaluate for name, dot in DOTS.items()},
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "erf": partial(_special, "erf"),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "normal_cdf": partial(_special, "ndtr"),
    "select": np.where,
    "if": np.where,
    "pick": lambda position, *choices: np.choose(position, choices, mode="clip"),
}

_REDUCERS: dict[str, Any] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def evaluate(graph: ComputeGraph, inputs: Sequence[np.ndarray]) -> np.ndarray:
    tensors = {
        stage.name: np.ravel(array)[: stage.size].reshape(stage.shape)
        for stage, array in zip(graph.inputs, inputs, strict=True)
    }
    for stage in graph.stages:
        if stage.body:
            tensors[stage.name] = evaluate_stage(stage, tensors)
    return tensors[graph.output.name]


def evaluate_stage(stage: Stage, tensors: Tensors) -> np.ndarray:
    assert stage.body
    if not stage.iterations:
        return np.full(stage.shape, stage.size and identity_of(stage).value, stage.dtype.storage)
    with np.errstate(all="ignore"):  # both sides of an `if` are evaluated here
        if stage.routine:
            values = ROUTINES[stage.routine](tensors[stage.producers[0]])[:, : stage.shape[1]]
        elif stage.reduce_axes:
            values = _reduce(stage, stage.body, tensors)
        else:
            values = tabulate(stage.body, stage.axes, tensors)
        return np.array(np.broadcast_to(values, stage.shape), stage.dtype.storage, order="C")


def tabulate(expression: Expression, axes: Sequence[Variable], tensors: Tensors) -> np.ndarray:
    """The expression over a grid of `axes`; of length 1 along those on which it does not depend."""
    match expression:
        case Constant(value, dtype):
            return np.full((1,) * len(axes), value, dtype)
        case Index():
            grid = np.indices([axis.extent for axis in axes], np.int32, sparse=True)
            start = np.zeros((1,) * len(axes), np.int32)
            return np.asarray(start + expression.evaluate(dict(zip(axes, grid, strict=True))))
        case Load():
            return _load(expression, axes, tensors)
        case Operation("cast", (operand,), dtype):
            return _cast(tabulate(operand, axes, tensors), operand.dtype, dtype)
        case Operation("bitcast", (operand,), dtype):
            return tabulate(operand, axes, tensors).view(dtype.storage)
    total, dots = dots_added(expression)
    if dots:
        return _dots(dots, axes, len(axes), tensors) + (
            tabulate(total, axes, tensors) if total else 0
        )
    operands = (tabulate(part, axes, tensors) for part in ordered_operands(expression))
    return np.asarray(FUNCTIONS[expression.name](*operands), expression.dtype)


def _dots(
    dots: Sequence[Operation], axes: Sequence[Variable], kept_axes: int, tensors: Tensors
) -> np.ndarray:
    """Their sum, also over all but the first axes. In floats that hold it exactly, for BLAS."""
    dot = DOTS[dots[0].name]
    words = ([tabulate(each.operands[side], axes, tensors) for each in dots] for side in (0, 1))
    a, b = dot.factors(*(np.stack(np.broadcast_arrays(*each), -1) for each in words))
    summed = (*(axis.extent for axis in axes[kept_axes:]), *a.shape[-2:])
    a, b = (np.broadcast_to(x, x.shape[:kept_axes] + summed) for x in (a, b))
    exact = np.float32 if math.prod(summed) * 255 * 255 < 1 << 24 else np.float64
    total = _contract(a.astype(exact), b.astype(exact), kept_axes).astype(np.int64)
    if dot.is_folded:
        total -= dot.offset(b).sum(tuple(range(kept_axes, b.ndim)), np.int64)
    return total.astype(np.int32)


def _load(load: Load, axes: Sequence[Variable], tensors: Tensors) -> np.ndarray:
    tensor = tensors[load.tensor]
    flat = tensor.reshape(-1)
    if not flat.size:  # an `if` skips it
        return np.zeros((1,) * len(axes), flat.dtype)
    exact = [index for index in load.indices if isinstance(index, Index)]
    if len(exact) == len(load.indices):
        offset = flatten(exact, tensor.shape)
        strides = [offset.stride(axis) for axis in axes]
        if None not in strides and offset.range[0] >= 0 and offset.range[1] < flat.size:
            return np.lib.stride_tricks.as_strided(
                flat[offset.constant :],
                [axis.extent if stride else 1 for axis, stride in zip(axes, strides, strict=True)],
                [(stride or 0) * flat.itemsize for stride in strides],
                writeable=False,
            )
    indices = (
        np.clip(tabulate(index, axes, tensors), 0, size - 1)
        for index, size in zip(load.indices, tensor.shape, strict=True)
    )
    return np.asarray(tensor[tuple(indices)])


def _reduce(stage: Stage, body: Expression, tensors: Tensors) -> np.ndarray:
    """Loops in Python over the outer reduction axes, as far as memory demands."""
    factors, is_dot = [body], isinstance(body, Operation) and body.name in DOTS
    if stage.reducer == "sum" and isinstance(body, Operation) and (body.name == "mul" or is_dot):
        factors = list(body.operands)
    looped, kept = [], list(stage.reduce_axes)
    used = [variables(factor) for factor in factors]
    while len(kept) > (is_dot or not uses(body, *DOTS)) and any(
        math.prod(a.extent for a in axes if a not in looped) > _CHUNK_ELEMENTS for axes in used
    ):
        looped.append(kept.pop(kept.index(min(kept, key=lambda axis: axis.extent))))
    axes = [*stage.axes, *kept]
    combine, total = _REDUCERS[stage.reducer], None
    wide = "float64" if stage.reducer == "sum" and stage.dtype.is_float else stage.dtype

    def parts(factors: Sequence[Expression]) -> Iterable[np.ndarray]:
        count = len(stage.axes)
        if isinstance(body, Operation) and is_dot and factors[1:]:
            return [_dots([replace(body, operands=tuple(factors))], axes, count, tensors)]
        arrays = [tabulate(factor, axes, tensors) for factor in factors]
        arrays[0] = np.broadcast_to(
            arrays[0], (*arrays[0].shape[:count], *(axis.extent for axis in kept))
        )
        if len(arrays) == 2 and kept:
            return (_contract(a, b, count) for a, b in _pieces(arrays, count))
        return [combine.reduce(reduce(np.multiply, arrays), tuple(range(count, len(axes))), wide)]

    for point in itertools.product(*(range(axis.extent) for axis in looped)):
        values = {axis: Index(value) for axis, value in zip(looped, point, strict=True)}
        for part in parts([rewrite(factor, values) for factor in factors]):
            total = part if total is None else combine(total, part, dtype=wide)
    return np.asarray(total)


def _pieces(factors: list[np.ndarray], kept_axes: int) -> Iterator[list[np.ndarray]]:
    """Cut along their longest summed axis, into sums that are short enough not to drift."""
    sizes = factors[0].shape[kept_axes:]
    axis, length = kept_axes + int(np.argmax(sizes)), max(sizes)
    step = length if math.prod(sizes) <= LONG_SUM else max(length * 1024 // math.prod(sizes), 1)
    for start in range(0, length, step):
        piece = (slice(None),) * axis + (slice(start, start + step),)
        yield [each[piece] if each.shape[axis] > 1 else each for each in factors]


def _contract(left: np.ndarray, right: np.ndarray, kept_axes: int) -> np.ndarray:
    """The sum of products over all but the first axes. Without unit axes einsum can use BLAS."""
    shape = np.broadcast_shapes(left.shape, right.shape)[:kept_axes]

    def subscripts(sizes: Sequence[int]) -> list[int]:
        return [axis for axis, size in enumerate(sizes) if size > 1]

    result = np.einsum(
        left.squeeze(),
        subscripts(left.shape),
        right.squeeze(),
        subscripts(right.shape),
        subscripts(shape),
        optimize=True,
    )
    return np.reshape(result, shape)

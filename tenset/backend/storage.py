"""Where each tensor of a loop nest lives, and its loads as flat offsets into that memory."""

import hashlib
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from tenset.backend.executable import ALIGNMENT
from tenset.program.dtype import BOOL, INT64, DType
from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    apply,
    cast,
    loads,
    variables,
)
from tenset.program.graph import Stage
from tenset.program.index import Index, Variable, flatten, is_within
from tenset.program.nest import LoopNest, Statement
from tenset.program.size import ceil_divide, is_open

STACK_LIMIT_BYTES = 2 << 20
_SAMPLES = 2048


class Packing(NamedTuple):
    """A weight stored in the order in which the loops read it: `packed[axes] = load`."""

    axes: tuple[Variable, ...]
    load: Load

    @property
    def offset(self) -> Index:
        return flatten(map(Index.of, self.axes), (axis.extent for axis in self.axes))


def layout_in(weight: Stage, packing: Packing | None) -> Hashable:
    """Where many of its elements lie. Loops that are split in other ways may give the same order,
    and differ only in the unused elements after its end."""
    order = b""
    if packing:
        shape = [axis.extent for axis in packing.axes]
        count = min(math.prod(shape), weight.size)
        places = np.r_[np.random.default_rng(0).integers(0, count, _SAMPLES), count - 1]
        places = np.r_[places, np.arange(max(count - _SAMPLES, 0), count)]
        at = dict(zip(packing.axes, np.unravel_index(places, shape) if shape else (), strict=True))
        indices = [index for index in packing.load.indices if isinstance(index, Index)]
        sources = flatten(indices, weight.shape).evaluate(at) + 0 * places
        is_plain = count == weight.size and np.array_equal(sources, places)
        order = b"" if is_plain else hashlib.sha256(sources.tobytes()).digest()
    return weight.dtype, weight.recipe, order


@dataclass(frozen=True)
class Buffer:
    home: Literal["argument", "scratch", "stack", "heap", "gpu"]
    dtype: DType
    shape: tuple[int, ...]
    origin: tuple[Index, ...]
    packing: Packing | None = None
    fill: Constant | None = None  # what a row that stands in for padding holds
    scratch_offset: int = 0
    is_padded: bool = False  # read through pointers to its rows; see `flat_value`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_fixed(self) -> bool:
        return not is_open(*self.shape)

    @property
    def nbytes(self) -> int:
        return aligned(self.size * self.dtype.itemsize)


def aligned(nbytes: int) -> int:
    return ceil_divide(nbytes, ALIGNMENT) * ALIGNMENT


def fill_name(value: Constant) -> str:
    return f"fill {value.dtype} {value.value}"


def plan_buffers(nest: LoopNest) -> dict[str, Buffer]:
    buffers = {}
    for statement in nest.statements:
        stage = statement.stage
        if stage.name in nest.graph.arguments:
            packing = _packing(nest, stage.name) if stage.is_weight else None
            buffers[stage.name] = Buffer(
                "argument", stage.dtype, stage.shape, (Index(),) * len(stage.shape), packing
            )
        elif statement.value:
            buffers[stage.name] = Buffer(
                "stack" if statement.parent else "scratch",
                stage.dtype,
                _padded(statement.shape),
                statement.origin,
            )
    stack_bytes, fixed = 0, [item for item in buffers.items() if item[1].is_fixed]
    for name, buffer in sorted(fixed, key=lambda item: item[1].nbytes):
        stack_bytes += buffer.nbytes * (buffer.home == "stack")
        if buffer.home == "stack" and stack_bytes > STACK_LIMIT_BYTES:
            buffers[name] = replace(buffer, home="heap")  # Ansor writes such programs; we do not
    return buffers


def assign_scratch(buffers: dict[str, Buffer]) -> int:
    """Give the buffers at the root their offsets, and return the bytes that they take."""
    end = 0
    for name, buffer in buffers.items():
        if buffer.home == "scratch":
            buffers[name] = replace(buffer, scratch_offset=end)
            end += buffer.nbytes
    return end


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Rows a multiple of 1 KiB apart would fight over a few of the cache's sets."""
    return (*shape[:-1], shape[-1] + 16) if shape and shape[-1] % 256 == 0 else shape


def _packing(nest: LoopNest, name: str) -> Packing | None:
    """Only for a weight that one reduction reads through one load, with little repetition."""
    reads = [
        (statement, load)
        for statement in nest.statements
        if statement.value
        for load in loads(statement.value)
        if load.tensor == name
    ]
    if len(reads) != 1:
        return None
    statement, load = reads[0]
    if not statement.stage.reduce_axes or not all(isinstance(i, Index) for i in load.indices):
        return None
    if any(index.sizes for index in load.indices if isinstance(index, Index)):
        return None
    used = variables(load)
    axes = tuple(
        part
        for loop in statement.outer_loops + statement.loops
        for part in loop.parts
        if part in used
    )
    if math.prod(axis.extent for axis in axes) > 2 * nest.graph.by_name[name].size + 4096:
        return None
    return Packing(axes, load)


def store_offset(statement: Statement, buffers: Mapping[str, Buffer]) -> Index:
    return flatten(statement.indices, buffers[statement.stage.name].shape)


def flat_value(expression: Expression, buffers: dict[str, Buffer]) -> Expression:
    """Each load gets one index, its offset; a padded load gets four, and adds a fill to `buffers`.

    `if(inside, x[row, column], fill)` becomes `x[row, column, inside, fill]`. It reads `column` of
    either the row or a row of fills, so the test moves out of the loop over columns.
    """
    match expression:
        case Load(tensor, _, dtype):
            return Load(tensor, (_offset(expression, buffers),), dtype)
        case Operation(
            "if", (inside, Load(tensor, (*rows, Index() as column)), Constant() as fill), dtype
        ) if dtype != BOOL:
            source = buffers[tensor]
            if (
                (source.home in ("argument", "scratch") or _is_band(source))
                and not source.packing
                and not loads(inside)
                and column.terms
                and column.variables.isdisjoint(variables(inside))
                and not is_open(source.shape[-1])
                and is_within(column, source.shape[-1])
            ):
                known = buffers.get(fill_name(fill))
                width = max(source.shape[-1], known.size if known else 0)
                buffers[fill_name(fill)] = Buffer("scratch", dtype, (width,), (Index(),), fill=fill)
                buffers[tensor] = replace(source, is_padded=True)
                row = _offset(Load(tensor, (*rows, Index())), buffers)
                return Load(tensor, (row, column, inside, fill), dtype)
    if isinstance(expression, Operation):
        return replace(
            expression, operands=tuple(flat_value(part, buffers) for part in expression.operands)
        )
    return expression


def _is_band(buffer: Buffer) -> bool:
    """Of whole rows, and too large for registers."""
    is_large = not buffer.is_fixed or buffer.nbytes > 4096
    return buffer.home != "gpu" and buffer.origin[-1:] == (Index(),) and is_large


def _offset(load: Load, buffers: dict[str, Buffer]) -> Expression:
    buffer = buffers[load.tensor]
    if buffer.packing:
        return buffer.packing.offset
    known = [
        index - start if isinstance(index, Index) else Index()
        for index, start in zip(load.indices, buffer.origin, strict=True)
    ]
    offset: Expression = flatten(known, buffer.shape)
    for axis, index in enumerate(load.indices):
        if not isinstance(index, Index):
            position = cast(flat_value(index, buffers), INT64)
            stride = math.prod(buffer.shape[axis + 1 :])
            offset = apply("add", apply("mul", position, stride), cast(offset, INT64))
    return offset

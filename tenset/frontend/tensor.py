"""An ONNX value as a view of a flat buffer, so that transposes and reshapes cost no kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tenset.frontend.facts import current, require, require_at_least, require_equal
from tenset.frontend.network import Room
from tenset.program.dtype import HALVES, DType
from tenset.program.evaluate import tabulate
from tenset.program.expression import Constant, Expression, Load, cast, widened
from tenset.program.index import Index, Nonlinear, Variable, flatten, unflatten
from tenset.program.size import (
    LARGEST,
    Function,
    as_size,
    at_most,
    atom_of,
    broadcast,
    broadcast_parts,
    either,
    equal,
    is_open,
    key_of,
    magnitude,
)

Shape = tuple[int, ...]
MAX_ELEMENTS = LARGEST


class _Name(str):
    window: Window


class Window(NamedTuple):
    """A whole buffer, seen in some shape. Until graphs are assembled, loads name windows."""

    buffer: str
    shape: Shape

    @property
    def name(self) -> str:
        name = _Name(f"{self.buffer}:{'x'.join(map(key_of, self.shape))}")
        name.window = self
        return name

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @staticmethod
    def of(load: Load) -> Window:
        assert isinstance(load.tensor, _Name)
        return load.tensor.window

    def with_sizes(self, new: Callable[[int], int]) -> Window:
        return Window(self.buffer, tuple(map(new, self.shape)))


class Linear(NamedTuple):
    """How a convolution or matmul was made, so that a batch norm can be folded into it."""

    build: Callable[[Tensor, Tensor | None], Tensor]
    weight: Tensor
    bias: Tensor | None
    weight_axis: int  # the axes of the output channels
    output_axis: int


def axes_of(shape: Sequence[int]) -> tuple[Variable, ...]:
    return tuple(Variable(f"@{number}", size) for number, size in enumerate(shape))


def position(axes: Sequence[Variable]) -> Index:
    """The row-major offset of the element at `axes`."""
    return flatten(map(Index.of, axes), (axis.extent for axis in axes))


def is_affine(*indices: Index) -> bool:
    return not any(isinstance(atom, Nonlinear) for index in indices for atom, _ in index.terms)


def dense_axes(offset: Index, size: int) -> list[Variable] | None:
    """The variables in memory order, if `offset` visits each of `size` elements once.

    For i < 2 and j < 3 in 6 elements, `2*j + i` gives [j, i]. `4*j + i` has gaps, and gives None.
    """
    axes = [atom for atom, _ in offset.terms if isinstance(atom, Variable)]
    covers = math.prod(axis.extent for axis in axes) == size
    return axes if covers and offset == position(axes) else None


def simplest(window: Window, indices: Sequence[Index]) -> tuple[Window, tuple[Index, ...]]:
    """The same element through the window that needs the least arithmetic.

    A [2, 3] buffer that is reshaped to [6] is read at [i // 3, i % 3]. That is the offset i, so it
    becomes [i] in a window of [6].
    """
    offset = flatten(indices, window.shape)
    if axes := dense_axes(offset, window.size):
        return Window(window.buffer, tuple(a.extent for a in axes)), tuple(map(Index.of, axes))
    if is_affine(offset) and not is_affine(*indices):
        return Window(window.buffer, (window.size,)), (offset,)
    return window, tuple(indices)


@dataclass(frozen=True, eq=False)
class Tensor:
    """Translators see `dtype`, in which a half is float32. So a computed half is never rounded, and
    only a weight's buffer holds halves. A constant may have any of ONNX's types until it is read.
    """

    shape: Shape  # as ONNX has it
    declared: str  # the type that ONNX gives it
    stored: str  # the buffer's
    window: Window
    indices: tuple[Index, ...]  # into the window, in terms of `axes_of(shape)`
    data: np.ndarray | None = None  # the buffer's contents, if it is a constant
    linear: Linear | None = None
    sizes: tuple[int, ...] | None = None  # the buffer's contents, if they follow from open sizes
    room: Room | None = None  # if it is all of a buffer that can grow

    @staticmethod
    def of(buffer: str, shape: Sequence[int], dtype: str, data: np.ndarray | None = None) -> Tensor:
        axes = [axis for axis in axes_of(_checked(shape)) if axis.extent != 1] or axes_of([1])
        window = Window(buffer, tuple(axis.extent for axis in axes))
        return Tensor(tuple(shape), dtype, dtype, window, tuple(map(Index.of, axes)), data)

    @staticmethod
    def with_room(buffer: str, shape: Sequence[int], dtype: str, room: Room) -> Tensor:
        whole = Tensor.of(buffer, put(shape, room.axis, room.length), dtype)
        return replace(whole.part(room.axis, 0, shape[room.axis]), room=room)

    def with_sizes(self, new: Callable[[int], int]) -> Tensor:
        shape, window = tuple(map(new, self.shape)), self.window.with_sizes(new)
        indices = tuple(index.with_sizes(new) for index in self.indices)
        sizes = self.sizes and tuple(map(new, self.sizes))
        if (shape, window, indices, sizes) == (self.shape, self.window, self.indices, self.sizes):
            return self
        room = self.room and Room(self.room.axis, new(self.room.length))
        changed = Tensor(shape, self.declared, self.stored, window, indices, self.data, None, sizes)
        return replace(changed.view(shape, lambda *at: at), room=room if 0 not in shape else None)

    @property
    def dtype(self) -> DType:
        return DType(self.stored).arithmetic

    @property
    def is_half(self) -> bool:
        """Whether its buffer holds halves."""
        return self.stored in HALVES

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """A constant that is broadcast or sliced to an open size is none."""
        return self.data is not None and not (is_open(*self.shape) or self.offset.sizes)

    @cached_property
    def offset(self) -> Index:
        return flatten(self.indices, self.window.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.size == self.window.size and self.offset == position(axes_of(self.shape))

    @property
    def is_dense(self) -> bool:
        """Contiguous in some order of its axes."""
        return self.size == self.window.size and dense_axes(self.offset, self.size) is not None

    @cached_property
    def order(self) -> Shape:
        """The axes from the slowest in memory to the fastest. Broadcast ones keep their place.

        An image of [1, 8, 5, 5] with its channels last has the offset `40*h + 8*w + c`. Its axes 1,
        2 and 3 have strides 1, 40 and 8, so the order is (0, 2, 3, 1).
        """
        strides = {
            number: max(
                magnitude(factor)
                for atom, factor in self.offset.terms
                if axis in Index.of(atom).variables
            )
            for number, axis in enumerate(axes_of(self.shape))
            if axis in self.offset.variables
        }
        ranked = iter(sorted(strides, key=lambda number: -strides[number]))
        return tuple(next(ranked) if number in strides else number for number in range(self.rank))

    @property
    def value(self) -> np.ndarray:
        """A constant's numbers."""
        return DType(self.stored).from_storage(self._elements) if self.is_half else self._elements

    @cached_property
    def _elements(self) -> np.ndarray:
        assert self.data is not None
        if not self.size or self.is_contiguous:
            return self.data.reshape(self.shape)
        stored = {self.window.name: np.ascontiguousarray(self.data).reshape(self.window.shape)}
        load = Load(self.window.name, self.indices)
        return np.broadcast_to(tabulate(load, axes_of(self.shape), stored), self.shape)

    def __call__(self, *indices: Expression) -> Expression:
        """One element. Only a dense tensor takes indices that depend on data.

        A transposed view has the `indices` (@1, @0). So `view(i, ids[j])` is `buffer[ids[j], i]`:
        an exact index is substituted, and a loaded one takes the place of its whole axis.
        """
        if self.data is not None and self.data.size == 1:
            number = DType(self.stored).from_storage(self.data).item()
            if self.dtype.is_float or float(number) == number:  # a digest has it as a float
                return Constant(number if self.dtype.is_float else int(number), self.dtype)
        given = dict(zip(axes_of(self.shape), indices, strict=True))
        exact = {axis: index for axis, index in given.items() if isinstance(index, Index)}
        loaded = {
            Index.of(axis): index
            for axis, index in given.items()
            if axis not in exact and axis.extent != 1
        }
        at = tuple(loaded.get(i) or i.substitute(exact) for i in self.indices)
        if self.sizes and not loaded:
            offset = self.offset.substitute(exact)
            if not (offset.terms or offset.sizes):  # it may be outside, where an `if` skips it
                return of_size(self.sizes[offset.constant % len(self.sizes)], self.dtype)
        return widened(Load(self.window.name, at, DType(self.stored)))

    def view(self, shape: Iterable[int], source: Callable[..., Iterable[Index]]) -> Tensor:
        """`source` maps the view's indices to this tensor's.

        Every second row of a transposed matrix is `lambda i, j: (2*i, j)`. Put into the transpose's
        `indices`, (@1, @0), that gives (@1, 2*@0): views of views still read the buffer directly.
        """
        sizes = _checked(shape)
        if 0 in sizes:
            nothing = np.zeros(0, self.stored if self.data is None else self.data.dtype)
            return replace(Tensor.of("", sizes, self.stored, nothing), declared=self.declared)
        values = dict(zip(axes_of(self.shape), source(*map(Index.of, axes_of(sizes))), strict=True))
        window, indices = simplest(self.window, [i.substitute(values) for i in self.indices])
        return Tensor(
            sizes, self.declared, self.stored, window, indices, self.data, None, self.sizes
        )

    def transpose(self, order: Sequence[int]) -> Tensor:
        if sorted(order) != list(range(self.rank)):
            raise ValueError(f"{list(order)} is not an order of {self.rank} axes")
        return self.view(
            (self.shape[axis] for axis in order),
            lambda *at: (at[order.index(axis)] for axis in range(self.rank)),
        )

    def reshape(self, shape: Sequence[int]) -> Tensor:
        why = f"shape {list(self.shape)} cannot be reshaped to {list(shape)}"
        for size in shape:
            require_at_least(size, 0, why)
        require_equal(math.prod(shape), self.size, why)
        return self.view(shape, lambda *at: unflatten(flatten(at, shape), self.shape))

    def broadcast(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        why, first = f"shape {list(self.shape)} does not broadcast to {list(shape)}", -self.rank
        require(self.rank <= len(shape), why)
        pairs = list(zip(self.shape, shape[len(shape) + first :], strict=True))
        for own, size in pairs:
            if own not in broadcast_parts(size):
                require(_fits(own, size), why)
        # An open size may turn out to be 1, and its index must then stay at 0.
        steps = [own != 1 and current(equal(own, size)) for own, size in pairs]
        return self.view(shape, lambda *at: map(Index.__mul__, at[len(shape) + first :], steps))

    def slice(self, axis: int, positions: range) -> Tensor:
        return self.part(axis, positions.start, len(positions), positions.step)

    def part(self, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        """`slice`, for numbers that may be open."""
        return self.view(
            put(self.shape, axis, count), lambda *at: put(at, axis, at[axis] * step + start)
        )

    def along(self, axis: int, rank: int) -> Tensor:
        """This vector, shaped to broadcast along one of `rank` axes."""
        return self.reshape(put((1,) * rank, axis, self.size))

    def with_unit_axes(self) -> Tensor:
        """Loads of a contiguous tensor then have an index for each axis."""
        if not self.is_contiguous:
            return self
        return replace(
            self,
            window=Window(self.window.buffer, self.shape),
            indices=tuple(map(Index.of, axes_of(self.shape))),
        )


def put(items: Sequence, at: int, *new: object) -> tuple:
    """`items` with `new` in place of one of them."""
    return (*items[:at], *new, *items[at + 1 :])


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    columns = list(zip(*((1,) * (rank - len(each)) + tuple(each) for each in shapes), strict=True))
    why = f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
    for sizes in columns:  # first what teaches the most
        for size, limit in _cut_sizes(sizes):
            require(at_most(size, limit), why)
    result = tuple(current(broadcast(*sizes)) for sizes in columns)
    for sizes, size in zip(columns, result, strict=True):
        widest = next((each for each in sizes if each == size), None)
        for own in sizes:
            if widest is None or own not in broadcast_parts(widest):
                require(_fits(own, size), why)
    return result


def _fits(own: int, size: int) -> int:
    return 1 if own in (1, size) else either(equal(own, size), equal(own, 1))


def _cut_sizes(sizes: Sequence[int]) -> Iterable[tuple[int, int]]:
    """(n, 512) where n meets min(n, 512), as a slice of a table of positions. Both are 1 together,
    so they broadcast only where they are equal."""
    parts = {part for size in sizes for part in broadcast_parts(size)}
    for cut in sorted(parts, key=key_of):
        if isinstance(atom := atom_of(cut), Function) and atom.kind == "min":
            limit, *others = sorted(atom.operands, key=is_open)
            if not is_open(limit) and limit > 1 and len(others) == 1 and others[0] in parts:
                yield others[0], limit


def of_size(size: int, dtype: DType) -> Expression:
    """As an element."""
    if is_open(size):
        return cast(Index(size), dtype)
    return Constant(float(size) if dtype.is_float else size, dtype)


def _checked(shape: Iterable[int]) -> Shape:
    sizes = tuple(map(as_size, shape))
    for size in sizes:
        if is_open(size) or size < 0:
            require_at_least(size, 0, f"the shape would be {list(sizes)}")
    if not is_open(*sizes) and math.prod(sizes) > MAX_ELEMENTS:
        raise ValueError(f"shape {list(sizes)} has more than {MAX_ELEMENTS:,} elements")
    return sizes

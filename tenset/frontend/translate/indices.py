"""Make indices safe to use. One that is out of range ends the run before it is used."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from tenset.frontend.builder import Builder, Element
from tenset.frontend.facts import current, require
from tenset.frontend.tensor import Tensor, Window
from tenset.frontend.translate.elementwise import add, clamp, less, minimum, select
from tenset.program.dtype import INT32, INT64
from tenset.program.expression import Expression, Load, Operation, apply, cast
from tenset.program.index import Index
from tenset.program.size import at_most, below, is_open


def wrapped(indices: np.ndarray, size: int) -> np.ndarray:
    """Constant ones, counted from the front."""
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise ValueError(f"index {outside[0]} is outside an axis of length {size}")
    return np.where(indices < 0, indices + size, indices).astype(np.int32)


def require_index_type(indices: Tensor) -> None:
    if indices.dtype not in (INT32, INT64):
        raise ValueError(f"its indices are {indices.dtype}")


def out_of_range(builder: Builder, x: Tensor, allowed: str, what: str = "an index") -> str:
    """The error for an element of `x`, which must be `allowed`."""
    sources = builder.inputs_behind(x)
    place = "in" if sources == [x.window.buffer] else "computed from"
    place = f"{place} input {', '.join(map(repr, sources))}" if sources else f"of {builder.origin}"
    return f"{what} {place} is out of range; it must be {allowed}"


def along_axes(sizes: Sequence[int]) -> str:
    """What indices into axes of these lengths may be."""
    if is_open(*sizes) or len(set(sizes)) != 1:
        return f"inside the axes that it indexes, {list(sizes)}"
    return f"from {-sizes[0]} to {sizes[0] - 1}"


def note_limit(builder: Builder, indices: Tensor, size: int) -> None:
    """So that inputs which are made up for a check stay below `size`."""
    buffer, sources = indices.window.buffer, builder.inputs_behind(indices)
    if not is_open(size) and size and (sources == [buffer] or _is_cast_input(builder, buffer)):
        builder.index_limits[sources[0]] = min(size, builder.index_limits.get(sources[0], size))


def _is_cast_input(builder: Builder, buffer: str) -> bool:
    """Whether it is an input of a type that ONNX takes for no index, converted to one."""
    match buffer in builder.drafts and builder.drafts[buffer].stage.body:
        case Operation("cast", (Load() as load,)) if load.dtype not in (INT32, INT64):
            return load.dtype.is_integer and Window.of(load).buffer not in builder.drafts
    return False


def trusted(index: Expression, size: int) -> Expression:
    """An index that we made, as an int32. Kernels are also timed on made-up indices of 0 and 1."""
    return minimum(cast(index, INT32), size - 1) if is_open(size) else cast(index, INT32)


def checked(builder: Builder, indices: Tensor, size: int) -> Element:
    """The indices into an axis of this length, as int32s from the front."""
    return checked_together(builder, [indices], [size])[0]


def checked_together(
    builder: Builder, columns: Sequence[Tensor], sizes: Sequence[int]
) -> list[Element]:
    """`checked` for tensors of one shape, with one kernel for them all."""
    pairs = list(zip(columns, sizes, strict=True))
    found = [_known(builder, *pair) for pair in pairs]
    if unknown := [pair for pair, index in zip(pairs, found, strict=True) if index is None]:
        tensors, lengths = zip(*unknown, strict=True)

        def is_outside(*values: Expression) -> Expression:
            tests = (
                apply("or", less(i, -size), apply("le", size, i))
                for i, size in zip(values, lengths, strict=True)
            )
            return reduce(partial(apply, "or"), tests)

        error = out_of_range(builder, tensors[0], along_axes(lengths))
        outside = builder.map("outside", is_outside, *tensors)
        builder.require_zero(outside, error)
        for pair in unknown:
            note_limit(builder, *pair)
    return [index or partial(_from_front, *pair) for pair, index in zip(pairs, found, strict=True)]


def _from_front(indices: Tensor, size: int, *at: Index) -> Expression:
    given = indices(*at)
    return cast(clamp(select(less(given, 0), add(given, size), given), 0, size - 1), INT32)


def _known(builder: Builder, indices: Tensor, size: int) -> Element | None:
    """Those that are constants or follow from sizes need no kernel to check them."""
    require_index_type(indices)
    if indices.is_constant and not is_open(size):
        table = builder.constant(wrapped(indices.value, size))
        return table if table.size != 1 else lambda *at: Index(int(table.value.sum()))
    if not (known := builder.known(indices)):
        return None
    numbers = [each for each in known if not is_open(each)] or known[:1]
    for each in (max(numbers), min(numbers), *filter(is_open, known)):
        why = f"index {each} is outside an axis of length {size}"
        require(below(each, size), why)
        require(at_most(-size, each), why)
    if len(known) > 1:
        return partial(_from_front, indices, size)
    return lambda *at: Index(current(known[0] + size * below(known[0], 0)))

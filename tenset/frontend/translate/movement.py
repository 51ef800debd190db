"""Operators that only move elements, most of them views; and shapes, constants and sequences."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.control import appended
from tenset.frontend.facts import current, decide, require, require_at_least, require_equal
from tenset.frontend.ports import dtype_name
from tenset.frontend.stored_tensors import array_of
from tenset.frontend.tensor import MAX_ELEMENTS, Tensor, broadcast_shape, put
from tenset.frontend.translate.site import Site, Translator, from_front
from tenset.program.dtype import FLOAT32, FLOAT64, INT64
from tenset.program.expression import Expression, apply, cast, within
from tenset.program.index import Index
from tenset.program.size import (
    LARGEST,
    below,
    ceil_divide,
    chosen,
    either,
    equal,
    exact_quotient,
    greatest,
    is_at_most,
    is_open,
    least,
)

_MAX_PARTS = 32  # of one stage, so that no kernel has hundreds of arguments


def _constant(site: Site) -> Tensor:
    name = site.node.attribute[0].name
    if name in ("value", "sparse_value"):
        return site.builder.constant(array_of(site.attribute(name)))
    return site.builder.constant(site.attribute(name), FLOAT32 if "float" in name else None)


def _constant_of_shape(site: Site) -> Tensor:
    value = site.attribute("value", None)
    fill = array_of(value).reshape(()) if value else np.float32(0)
    return site.builder.constant(fill).broadcast(tuple(site.numbers(0, "shape")))


def _range(site: Site) -> Tensor:
    if not all(x.is_constant for x in site.tensors):
        return _open_range(site)
    start, limit, delta = (
        site.value(number, name).item() for number, name in enumerate(("start", "limit", "delta"))
    )
    if (count := max(-int((start - limit) // delta), 0)) > MAX_ELEMENTS:
        raise ValueError(f"it has more than {MAX_ELEMENTS:,} elements")
    if isinstance(start, float):
        count = max(math.ceil(np.divide(limit - start, delta, dtype=site[0].dtype.storage)), 0)
    return site.builder.constant(start + np.arange(count) * delta, site[0].dtype)


def _open_range(site: Site) -> Tensor:
    builder, dtype = site.builder, site[0].dtype
    start, limit, delta = (x.reshape(()) for x in site.tensors)
    known = [None if dtype.is_float else builder.known(x) for x in (start, limit, delta)]
    if known[0] and known[1] and known[2] and not is_open(step := known[2][0]) and step:
        distance = (known[1][0] - known[0][0]) * (1 if step > 0 else -1)
        count = greatest(ceil_divide(distance, abs(step)), 0)
    else:

        def steps(first: Expression, last: Expression, step: Expression) -> Expression:
            quotient = apply("div", cast(apply("sub", last, first), FLOAT64), cast(step, FLOAT64))
            return cast(apply("ceil", quotient), INT64)

        (count,) = builder.read(builder.map("count", steps, start, limit, delta), 0, LARGEST + 1)
    return builder.compute(
        "range", (count,), lambda i: apply("add", start(), apply("mul", cast(i, dtype), delta()))
    )


def _reshape(site: Site) -> Tensor:
    x, shape = site[0], site.numbers(1, "shape")
    if not site.attribute("allowzero", 0):
        # Sizes that make up the whole are 0 only where it is empty, and then stand for themselves.
        product = math.prod(size for size in shape if size not in (0, -1))
        is_literal = is_open(product) and exact_quotient(x.size, product) is not None
        for axis, size in enumerate(shape):
            if size == 0 or (is_open(size) and axis < x.rank and not is_literal):
                shape[axis] = _or_copied(size, x.shape[axis])
    missing = [current(equal(size, -1)) for size in shape]
    if any(missing):
        why = f"shape {list(x.shape)} cannot be reshaped to {shape}"
        require(below(sum(missing), 2), why)
        others = math.prod(map(greatest, shape, missing))
        require(others != 0, why)
        shape = [
            chosen(is_it, x.size // others, size if is_it == 0 else greatest(size, 0))
            for is_it, size in zip(missing, shape, strict=True)
        ]
    return x.reshape([*map(current, shape)])


def _or_copied(size: int, own: int) -> int:
    """A 0 stands for the input's own size. One that follows from shapes is taken at its word."""
    return size if is_open(size) and is_at_most(0, size) else chosen(equal(size, 0), own, size)


def _expand(site: Site) -> Tensor:
    shape = tuple(site.numbers(1, "shape"))
    for size in shape:
        require_at_least(size, 0, f"its shape is {list(shape)}")
    return site[0].broadcast(broadcast_shape(site[0].shape, shape))


def _flatten(site: Site) -> Tensor:
    shape, axis = site[0].shape, site.attribute("axis", 1)
    return site[0].reshape((math.prod(shape[:axis]), math.prod(shape[axis:])))


def _squeeze(site: Site) -> Tensor:
    x = site[0]
    axes = [from_front(axis, x.rank) for axis in site.numbers(1, "axes", ())]
    axes = axes or [axis for axis, size in enumerate(x.shape) if decide(equal(size, 1))]
    for axis in axes:
        require_equal(x.shape[axis], 1, f"axis {axis} of {list(x.shape)} cannot be squeezed")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


def _unsqueeze(site: Site) -> Tensor:
    shape, axes = list(site[0].shape), site.numbers(1, "axes")
    for axis in sorted(from_front(axis, site[0].rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return site[0].reshape(shape)


def _slice(site: Site) -> Tensor:
    x, starts = site[0], site.numbers(1, "starts")
    for start, end, axis, step in zip(
        starts,
        site.numbers(2, "ends"),
        site.numbers(3, "axes", range(len(starts))),
        site.numbers(4, "steps", [1] * len(starts)),
        strict=True,
    ):
        axis = from_front(axis, x.rank)
        if is_open(x.shape[axis], start, end, step):
            x = x.part(axis, *map(current, _open_slice(x.shape[axis], start, end, step)))
        else:
            x = x.slice(axis, range(x.shape[axis])[max(start, -x.shape[axis]) : end : step])
    return x


def _open_slice(length: int, start: int, end: int, step: int) -> tuple[int, int, int]:
    """The first position, the count and the step. The first means nothing where there is none."""
    require(1 - equal(step, 0), "its step is 0")

    def from_start(at: int) -> int:
        if not is_open(at) and abs(at) >= LARGEST:
            return length if at > 0 else -1
        return at + length * current(below(at, 0))

    if not decide(below(0, step)):
        first = least(greatest(from_start(start), 0), length - 1)
        return first, greatest(ceil_divide(first - greatest(from_start(end), -1), -step), 0), step
    last = least(from_start(end), length)
    if step == 1 and last == length and not is_open(start) and start < 0:
        return length - least(-start, length), least(-start, length), 1
    first = greatest(from_start(start), 0)
    return first, greatest(ceil_divide(last - first, step), 0), step


def _pieces(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    why = f"a length of {x.shape[axis]} does not split into {list(sizes)}"
    for size in sizes:
        require_at_least(size, 0, why)
    require_equal(sum(sizes), x.shape[axis], why)
    return [x.part(axis, *each) for each in zip(accumulate(sizes, initial=0), sizes, strict=False)]


def _split(site: Site) -> list[Tensor]:
    axis, count = site.axis(0), len(site.node.output)
    length = site[0].shape[axis]
    each = ceil_divide(length, count)
    even = [each] * (count - 1) + [length - each * (count - 1)]
    if not is_open(length):
        even = [max(min(each, length - each * number), 0) for number in range(count)]
    return _pieces(site[0], axis, site.numbers(1, "split", None) or even)


def _require_alike(parts: Sequence[Tensor], axis: int, unless: int = 0) -> None:
    if len({(put(part.shape, axis), part.dtype) for part in parts}) > 1:
        listed = ", ".join(dict.fromkeys(f"{part.stored} {list(part.shape)}" for part in parts))
        why = f"{listed} cannot be joined along axis {axis}"
        require(len({(part.rank, part.dtype) for part in parts}) == 1, why)
        for part in parts[1:]:
            for a, b in zip(put(parts[0].shape, axis), put(part.shape, axis), strict=True):
                require(either(unless, equal(a, b)), why)


def _concat(site: Site) -> Tensor:
    """An input that a graph hands back longer grows in place, where it has the room."""
    (x, *others), axis = site.tensors, site.axis()
    if x.room and x.room.axis == axis and len(others) == 1 and others[0].size:
        _require_alike(site.tensors, axis, unless=equal(x.shape[axis], 0))
        return appended(site.builder, x, others[0])
    return concatenate(site.builder, site.tensors, axis)


def concatenate(builder: Builder, tensors: Sequence[Tensor], axis: int) -> Tensor:
    parts = [tensor for tensor in tensors if tensor.size] or tensors[:1]
    _require_alike(parts, axis)
    if len(parts) == 1:
        return parts[0]
    if all(part.is_constant for part in parts):
        return builder.constant(np.concatenate([part.value for part in parts], axis))
    if len(parts) > _MAX_PARTS:
        runs = (parts[first : first + _MAX_PARTS] for first in range(0, len(parts), _MAX_PARTS))
        return concatenate(builder, [concatenate(builder, run, axis) for run in runs], axis)
    starts = list(accumulate((part.shape[axis] for part in parts), initial=0))

    def choose(at: Sequence[Index], first: int, end: int) -> Expression:
        if end - first == 1:
            return parts[first](*put(at, axis, at[axis] - starts[first]))
        middle = (first + end) // 2
        return apply(
            "if",
            apply("lt", at[axis], starts[middle]),
            choose(at, first, middle),
            choose(at, middle, end),
        )

    return builder.compute(
        "concat",
        put(parts[0].shape, axis, starts[-1]),
        lambda *at: choose(at, 0, len(parts)),
        builder.leading(parts).order,
    )


def _tile(site: Site) -> Tensor:
    x, repeats = site[0], site.numbers(1, "repeats")
    return x.view(
        (size * count for size, count in zip(x.shape, repeats, strict=True)),
        lambda *at: (index % size for index, size in zip(at, x.shape, strict=True)),
    )


def _pad(site: Site) -> Tensor:
    x, pads, mode = site[0], site.numbers(1, "pads"), site.attribute("mode", "constant")
    axes = [from_front(axis, x.rank) for axis in site.numbers(3, "axes", range(x.rank))]
    befores, shape = [0] * x.rank, list(x.shape)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] += before + after
        x = x.slice(axis, range(max(-before, 0), x.shape[axis] + min(after, 0)))
        befores[axis] = max(before, 0)
    if tuple(shape) == x.shape:
        return x
    given = site.optional(2)
    default = site.builder.constant(site.attribute("value", 0), x.dtype)
    fill = given if given and given.size else default
    if not x.size:
        return fill.reshape(()).broadcast(tuple(shape))

    def source(index: Index, size: int) -> Index:
        if mode == "constant" or (index.range[0] >= 0 and index.range[1] < size):
            return index
        if mode == "edge" or size == 1:
            return index.at_least(0).at_most(size - 1)
        if mode == "wrap":
            return index % size
        if index.range[0] <= -size or index.range[1] > 2 * (size - 1):
            index %= 2 * (size - 1)
        return index.at_least(0).at_most(size - 1) * 2 - index

    def element(*at: Index) -> Expression:
        inner = [source(at[axis] - befores[axis], size) for axis, size in enumerate(x.shape)]
        if mode != "constant":
            return x(*inner)
        return apply("if", within(inner, x.shape), x(*inner), fill.reshape(())())

    return site.builder.compute("padded", tuple(shape), element, x.order)


def _trilu(site: Site) -> Tensor:
    x = site[0]
    k = max(-x.shape[-2], min(site.numbers(1, "k", [0])[0], x.shape[-1]))

    def element(*at: Index) -> Expression:
        pair = (at[-2] + k, at[-1]) if site.attribute("upper", 1) else (at[-1], at[-2] + k)
        return apply("select", apply("le", *pair), x(*at), 0)

    return site.builder.compute("trilu", x.shape, element, x.order)


def _depth_to_space(site: Site) -> Tensor:
    (n, c, h, w), block = site[0].shape, site.attribute("blocksize")
    c //= block * block
    if site.attribute("mode", "DCR") == "DCR":
        x = site[0].reshape((n, block, block, c, h, w)).transpose((0, 3, 4, 1, 5, 2))
    else:
        x = site[0].reshape((n, c, block, block, h, w)).transpose((0, 1, 4, 2, 5, 3))
    return x.reshape((n, c, h * block, w * block))


def _space_to_depth(site: Site) -> Tensor:
    (n, c, h, w), block = site[0].shape, site.attribute("blocksize")
    x = site[0].reshape((n, c, h // block, block, w // block, block))
    order = (0, 3, 5, 1, 2, 4) if site.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.transpose(order).reshape((n, c * block * block, h // block, w // block))


def _sequence(site: Site) -> tuple[Tensor, ...]:
    if not isinstance(sequence := site.inputs[0], tuple):
        raise ValueError("its input is not a sequence")
    return sequence


def _split_to_sequence(site: Site) -> list[tuple[Tensor, ...]]:
    x, axis, given = site[0], site.axis(0), site.optional(1)
    sizes, length = site.numbers(1, "split", [1]), x.shape[axis]
    if not given or not given.rank:
        sizes = [min(sizes[0], length - start) for start in range(0, length, sizes[0])]
    pieces = _pieces(x, axis, sizes)
    if not given and not site.attribute("keepdims", 1):
        pieces = [piece.reshape(put(piece.shape, axis)) for piece in pieces]
    return [tuple(pieces)]


def _sequence_insert(site: Site) -> list[tuple[Tensor, ...]]:
    sequence = _sequence(site)
    (at,) = site.numbers(2, "position", [len(sequence)])
    return [(*sequence[:at], site[1], *sequence[at:])]


def _concat_from_sequence(site: Site) -> Tensor:
    parts, stacks = _sequence(site), site.attribute("new_axis", 0)
    axis = site.axis(rank=parts[0].rank + stacks)
    if stacks:
        parts = tuple(part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts)
    return concatenate(site.builder, parts, axis)


TRANSLATORS: dict[str, Translator] = {
    "Concat": _concat,
    "ConcatFromSequence": _concat_from_sequence,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": lambda site: site.builder.constant(
        np.eye(site[0].shape[0], site[0].shape[1], k=site.attribute("k", 0)),
        dtype_name(code) if (code := site.attribute("dtype", 0)) else site[0].declared,
    ),
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "SequenceAt": lambda site: _sequence(site)[site.value(1, "position").item()],
    "SequenceConstruct": lambda site: [tuple(site.tensors)],
    "SequenceEmpty": lambda site: [()],
    "SequenceInsert": _sequence_insert,
    "SequenceLength": lambda site: site.builder.constant(len(_sequence(site)), INT64),
    "Shape": lambda site: site.builder.sizes(
        site[0].shape[site.attribute("start", 0) : site.attribute("end", None)]
    ),
    "Size": lambda site: site.builder.sizes([site[0].size], ()),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda site: site[0].transpose(site.attribute("perm", range(site[0].rank)[::-1])),
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}

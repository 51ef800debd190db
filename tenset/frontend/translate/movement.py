"""Operators that only move elements, most of them views; and shapes, constants and sequences."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.ports import dtype_name
from tenset.frontend.stored_tensors import array_of
from tenset.frontend.tensor import MAX_ELEMENTS, Tensor, broadcast_shape, put
from tenset.frontend.translate.site import Site, Translator, from_front
from tenset.program.dtype import FLOAT32, INT64
from tenset.program.expression import Expression, apply, within
from tenset.program.index import Index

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
    start, limit, delta = (
        site.value(number, name).item() for number, name in enumerate(("start", "limit", "delta"))
    )
    if (count := max(-int((start - limit) // delta), 0)) > MAX_ELEMENTS:
        raise ValueError(f"it has more than {MAX_ELEMENTS:,} elements")
    if isinstance(start, float):
        count = max(math.ceil(np.divide(limit - start, delta, dtype=site[0].dtype.storage)), 0)
    return site.builder.constant(start + np.arange(count) * delta, site[0].dtype)


def _reshape(site: Site) -> Tensor:
    x, shape = site[0], site.numbers(1, "shape")
    if not site.attribute("allowzero", 0):
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    if shape.count(-1) == 1 and (known := -math.prod(shape)) and x.size % known == 0:
        shape[shape.index(-1)] = x.size // known
    return x.reshape(shape)


def _flatten(site: Site) -> Tensor:
    shape, axis = site[0].shape, site.attribute("axis", 1)
    return site[0].reshape((math.prod(shape[:axis]), math.prod(shape[axis:])))


def _squeeze(site: Site) -> Tensor:
    x = site[0]
    axes = [from_front(axis, x.rank) for axis in site.numbers(1, "axes", ())]
    return x.reshape(
        [size for axis, size in enumerate(x.shape) if (axis not in axes if axes else size != 1)]
    )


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
        x = x.slice(axis, range(x.shape[axis])[max(start, -x.shape[axis]) : end : step])
    return x


def _pieces(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"a length of {x.shape[axis]} does not split into {list(sizes)}")
    return [x.slice(axis, range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def _split(site: Site) -> list[Tensor]:
    axis, count = site.axis(0), len(site.node.output)
    length = site[0].shape[axis]
    each = -(-length // count)
    even = [max(min(each, length - each * number), 0) for number in range(count)]
    return _pieces(site[0], axis, site.numbers(1, "split", None) or even)


def concatenate(builder: Builder, tensors: Sequence[Tensor], axis: int) -> Tensor:
    parts = [tensor for tensor in tensors if tensor.size] or tensors[:1]
    if len({(put(part.shape, axis), part.dtype) for part in parts}) > 1:
        listed = ", ".join(dict.fromkeys(f"{part.stored} {list(part.shape)}" for part in parts))
        raise ValueError(f"{listed} cannot be joined along axis {axis}")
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
    "Concat": lambda site: concatenate(site.builder, site.tensors, site.axis()),
    "ConcatFromSequence": _concat_from_sequence,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda site: site[0].broadcast(
        broadcast_shape(site[0].shape, tuple(site.numbers(1, "shape")))
    ),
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
    "Shape": lambda site: site.builder.constant(
        site[0].shape[site.attribute("start", 0) : site.attribute("end", None)], INT64
    ),
    "Size": lambda site: site.builder.constant(site[0].size, INT64),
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

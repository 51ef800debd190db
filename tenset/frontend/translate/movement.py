"""Operators that only move elements, most of them views; and shapes and constants."""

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
from tenset.frontend.translate.axes import named, regrouped, selected, with_axes, without_axes
from tenset.frontend.translate.elementwise import convert
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import FLOAT32, FLOAT64, INT64, DType
from tenset.program.expression import Expression, apply, cast
from tenset.program.index import Index
from tenset.program.size import (
    LARGEST,
    below,
    broadcast_parts,
    ceil_divide,
    either,
    equal,
    exact_quotient,
    greatest,
    is_at_most,
    is_below,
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
    x, given = site[0], site.numbers(1, "shape")
    why = f"shape {list(x.shape)} cannot be reshaped to {given}"
    for size in given:
        require_at_least(size, -1, why)
    if -1 in given:
        _require_unstretched(x, given, why)
    # Sizes that make up the whole are 0 only where it is empty, and then stand for themselves.
    product = math.prod(size for size in given if size not in (0, -1))
    is_literal = is_open(product) and exact_quotient(x.size, product) is not None
    missing, shape = [current(equal(size, -1)) for size in given], []
    for axis, (size, is_missing) in enumerate(zip(given, missing, strict=True)):
        # So does any that follows from shapes. Only a 0 in the data stands for the input's size.
        is_data = is_open(size) and not (is_literal or is_at_most(0, size)) and axis < x.rank
        if (size == 0 or is_data) and not site.attribute("allowzero", 0):
            size = greatest(size, equal(size, 0) * x.shape[axis]) if is_data else x.shape[axis]
        shape.append(greatest(size, is_missing) if is_missing else size)
    if any(missing):
        require(below(sum(missing), 2), why)
        require(0 not in shape, why)
        rest = x.size // math.prod(shape)
        shape = [selected([flag], [rest], size) for flag, size in zip(missing, shape, strict=True)]
    shape = [*map(current, shape)]
    if x.size or not is_open(*shape):
        return x.reshape(shape)
    require_equal(math.prod(shape), 0, why)
    return regrouped(site.builder, x, shape)


def _require_unstretched(x: Tensor, given: Sequence[int], why: str) -> None:
    """As in view(batch, -1, 512), after a mask has been added whose first size the file also calls
    `batch`. Only a mask could stretch that, and the -1 would then mix the entries of its batch."""
    for size in x.shape:
        parts = broadcast_parts(size)
        for own in given if size not in given and len(set(map(str, parts))) == 1 else ():
            if own in parts:
                require_equal(size, own, why)


def _expand(site: Site) -> Tensor:
    shape = tuple(site.numbers(1, "shape"))
    for size in shape:
        require_at_least(size, 0, f"its shape is {list(shape)}")
    return site[0].broadcast(broadcast_shape(site[0].shape, shape))


def _flatten(site: Site) -> Tensor:
    shape, axis = site[0].shape, site.attribute("axis", 1)
    return site[0].reshape((math.prod(shape[:axis]), math.prod(shape[axis:])))


def _squeeze(site: Site) -> Tensor:
    x, axes = site[0], site.numbers(1, "axes", ())
    axes = axes or [axis for axis, size in enumerate(x.shape) if decide(equal(size, 1))]
    for axis, flag in enumerate(named(axes, x.rank)):
        why = f"axis {axis} of {list(x.shape)} cannot be squeezed"
        require(either(1 - flag, equal(x.shape[axis], 1)), why)
    return without_axes(site.builder, x, axes)


def _pieces(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    why = f"a length of {x.shape[axis]} does not split into {list(sizes)}"
    for size in sizes:
        require_at_least(size, 0, why)
    require_equal(sum(sizes), x.shape[axis], why)
    sizes = sizes if x.shape[axis] else [0] * len(sizes)
    return [x.part(axis, *each) for each in zip(accumulate(sizes, initial=0), sizes, strict=False)]


def _split(site: Site) -> list[Tensor]:
    axis, count = site.axis(0), len(site.node.output)
    length = site[0].shape[axis]
    each = ceil_divide(length, count)
    even = [each] * (count - 1) + [length - each * (count - 1)]
    if not is_open(length):
        even = [max(min(each, length - each * number), 0) for number in range(count)]
    elif site.opset < 18:  # the parts must be equal, and should look it
        even = [length // count] * count
    return _pieces(site[0], axis, site.numbers(1, "split", None, count) or even)


def _require_alike(model: Tensor, parts: Sequence[Tensor], axis: int, spares: bool) -> None:
    """It `spares` a part that has no length, whose other sizes ONNX Runtime ignores."""
    if len({(put(part.shape, axis), part.dtype) for part in parts}) > 1:
        listed = ", ".join(dict.fromkeys(f"{part.stored} {list(part.shape)}" for part in parts))
        why = f"{listed} cannot be joined along axis {axis}"
        require(len({(part.rank, part.dtype) for part in parts}) == 1, why)
        for part in parts:
            is_spared = equal(part.shape[axis], 0) if spares else 0
            for a, b in zip(put(model.shape, axis), put(part.shape, axis), strict=True):
                require(either(is_spared, equal(a, b)), why)


def _concat(site: Site) -> Tensor:
    """An input that a graph hands back longer grows in place, where it has the room."""
    (x, *others), axis = site.tensors, site.axis()
    if x.room and x.room.axis == axis and len(others) == 1 and others[0].size:
        _require_alike(others[0], site.tensors, axis, spares=True)
        return appended(site.builder, x, others[0])
    return concatenate(site.builder, site.tensors, axis)


def concatenate(builder: Builder, tensors: Sequence[Tensor], axis: int) -> Tensor:
    parts = [tensor for tensor in tensors if tensor.size] or tensors[:1]
    # Where every part may be empty, sparing them would leave none of the result's sizes simple.
    model = next((part for part in parts if is_below(0, part.shape[axis])), None)
    _require_alike(model or parts[0], parts, axis, spares=bool(model))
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
        put((model or parts[0]).shape, axis, starts[-1]),
        lambda *at: choose(at, 0, len(parts)),
        builder.leading(parts).order,
    )


def _tile(site: Site) -> Tensor:
    x, repeats = site[0], site.numbers(1, "repeats", count=site[0].rank)
    for count in repeats:
        require_at_least(count, 0, f"its repeats are {repeats}")
    return x.view(
        (size * count for size, count in zip(x.shape, repeats, strict=True)),
        lambda *at: (index % size for index, size in zip(at, x.shape, strict=True)),
    )


def _diagonal(x: Tensor, k: int) -> int:
    """`k`, kept so near the matrix that it can be added to an index."""
    if is_open(*x.shape[-2:]) and not is_open(k) and abs(k) < LARGEST // 2:
        return k
    return greatest(-x.shape[-2], least(k, x.shape[-1]))


def _eye_like(site: Site) -> Tensor:
    x, k = site[0], site.attribute("k", 0)
    require(x.rank == 2, f"its input is {list(x.shape)}, not a matrix")
    dtype = dtype_name(code) if (code := site.attribute("dtype", 0)) else x.declared
    if not is_open(*x.shape):
        return site.builder.constant(np.eye(x.shape[0], x.shape[1], k=k), dtype)
    ones = site.builder.compute("eye", x.shape, lambda i, j: apply("eq", i + _diagonal(x, k), j))
    return convert(site.builder, ones, DType(dtype))


def _trilu(site: Site) -> Tensor:
    x = site[0]
    k = _diagonal(x, site.numbers(1, "k", [0], 1)[0])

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
    for size in (h, w):
        require_equal(size % block, 0, f"{list(site[0].shape)} has no whole blocks of {block}")
    x = site[0].view(
        (n, c, h // block, block, w // block, block),
        lambda *at: (*at[:2], at[2] * block + at[3], at[4] * block + at[5]),
    )
    order = (0, 3, 5, 1, 2, 4) if site.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.transpose(order).reshape((n, c * block * block, h // block, w // block))


TRANSLATORS: dict[str, Translator] = {
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda site: site.builder.sizes(
        site[0].shape[site.attribute("start", 0) : site.attribute("end", None)]
    ),
    "Size": lambda site: site.builder.sizes([site[0].size], ()),
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda site: site[0].transpose(site.attribute("perm", range(site[0].rank)[::-1])),
    "Trilu": _trilu,
    "Unsqueeze": lambda site: with_axes(site.builder, site[0], site.numbers(1, "axes")),
}

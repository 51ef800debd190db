"""Between floats and integers: x = (q - zero) * scale.

A dequantized tensor is an ordinary float one, but the builder remembers its integers. A reader that
can work on those does, and if all can, the floats are never computed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.facts import current, require, require_equal
from tenset.frontend.scaled import Scaled, Term, compact
from tenset.frontend.tensor import Tensor, axes_of, put
from tenset.frontend.translate.elementwise import add, clamp, div, less, mul, select, sub
from tenset.frontend.translate.site import from_front
from tenset.program.dtype import FLOAT32, INT8, INT32, UINT8, DType
from tenset.program.expression import Constant, Expression, apply, bitcast, cast
from tenset.program.index import Index, unflatten
from tenset.program.size import ceil_divide, is_open

# Types that no buffer has. Their values are held in bytes.
_SHORT_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}
_FAR = float(1 << 30)  # past every type's range, and still an int32 with a zero point added
_MOST_FOLDED = 1 << 22  # elements of a weight that is dequantized before anything asks for it
_SHORTEST_ROW = 128  # whose extremes are worth finding apart


def remembered(builder: Builder, x: Tensor, scaled: Scaled) -> Tensor:
    """`x`, which is all of a buffer, and known from now on to equal `scaled`."""
    if x.size and x.is_dense:
        builder.scaled[x.window.buffer] = scaled.mapped(
            lambda each: each.broadcast(x.shape).transpose(x.order)
        )
    return x


def behind(builder: Builder, x: Tensor) -> Scaled | None:
    """In the shape of `x`, which may be any view of what was remembered."""
    if not (x.size and (scaled := builder.scaled.get(x.window.buffer))):
        return None

    def viewed(whole: Tensor) -> Tensor:
        whole = builder.current(whole)

        def source(*at: Index) -> Sequence[Index]:
            offset = x.offset.substitute(dict(zip(axes_of(x.shape), at, strict=True)))
            return unflatten(offset, whole.shape)

        return whole.view(x.shape, source)

    return scaled.mapped(viewed)


def bytes_behind(builder: Builder, x: Tensor) -> Term | None:
    """If `x` is 8-bit integers, or shorter ones, dequantized and no more."""
    scaled = behind(builder, x)
    is_plain = scaled and len(scaled.terms) == 1 and not scaled.is_clamped
    return (
        scaled.terms[0] if scaled and is_plain and scaled.terms[0].codes.dtype.bits == 8 else None
    )


def held(builder: Builder, q: Tensor) -> Tensor:
    """In a type that buffers have."""
    if q.stored in _SHORT_RANGES:
        return builder.constant(q.value.astype(np.uint8 if q.stored[0] == "u" else np.int8))
    if not q.dtype.is_integer or q.dtype.bits > 32:
        raise ValueError(f"{q.declared} is no quantized type")
    return q


def zero_of(builder: Builder, zero: Tensor | None) -> Tensor:
    if not zero:
        return builder.constant(0, INT32)
    return builder.map("zero", lambda z: cast(z, INT32), held(builder, zero))


def shifted(builder: Builder, zero: Tensor, by: int) -> Tensor:
    return builder.map("zero", lambda z: add(z, by), compact(zero)) if by else zero


def retyped(builder: Builder, q: Tensor, zero: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """Bytes as signed or unsigned ones, and the zero point with which they mean the same."""
    if q.dtype == dtype:
        return q, zero
    zero = shifted(builder, zero, int(dtype.range[0] - q.dtype.range[0]))
    if twin := behind(builder, q):
        return twin.terms[0].codes, zero
    flipped = builder.map("flip", lambda v: apply("bit_xor", bitcast(v, dtype), _top(dtype)), q)
    itself = Term(q, zero_of(builder, None), builder.constant(1, FLOAT32))
    return remembered(builder, flipped, Scaled((itself,))), zero


def _top(dtype: DType) -> int:
    return -128 if dtype == INT8 else 128


def activation_type(builder: Builder) -> DType:
    """Whatever the file says, bytes are stored as the target's dot product reads them."""
    return INT8 if "dot_ss" in builder.dots else UINT8


def loaded(builder: Builder, x: Tensor) -> Tensor:
    """A single number is written into a kernel. As a weight, it lets layers share that kernel."""
    x = compact(x)
    if not x.is_constant or x.size != 1 or x.value.item() in (0, 128, -128):
        return x
    if (key := ("loaded", x.dtype, x.value.item())) not in builder.scope.results:
        builder.scope.results[key] = builder.constant(np.repeat(x.value, 2)).part(0, 0, 1)
    return builder.scope.results[key].reshape(x.shape)


def spread(x: Tensor, shape: Sequence[int], axis: int, block: int) -> Tensor:
    """A scale or a zero point, so that it broadcasts to the tensor of that shape."""
    if x.size == 1:
        return x.reshape((1,) * len(shape))
    why = f"a scale or zero point of shape {list(x.shape)} does not fit {list(shape)}"
    axis = from_front(axis, len(shape))
    if not block:
        require(x.rank == 1, why)
        require_equal(x.size, shape[axis], why)
        return x.along(axis, len(shape))
    require(block > 0 and x.rank == len(shape), why)
    for own, wanted in zip(x.shape, put(shape, axis, ceil_divide(shape[axis], block)), strict=True):
        require_equal(own, wanted, why)
    return x.view(shape, lambda *at: put(at, axis, at[axis] // block))


def _scaled(q: Expression, zero: Expression, scale: Expression) -> Expression:
    q = cast(q, INT32)
    return mul(cast(q if zero == Constant(0, INT32) else sub(q, zero), FLOAT32), scale)


def floats_of(builder: Builder, term: Term) -> Tensor:
    """The term's zero and scale need only broadcast."""
    codes, zero, scale, *_ = term
    if codes.dtype.bits == 8 and not codes.is_constant and behind(builder, codes):
        codes, zero = retyped(builder, codes, zero, UINT8 if codes.dtype == INT8 else INT8)
    parts = [
        x.broadcast(codes.shape) for x in (codes, loaded(builder, zero), loaded(builder, scale))
    ]
    result = builder.compute(
        "dequantize",
        codes.shape,
        lambda *at: _scaled(*(part(*at) for part in parts)),
        codes.order,
        fold=not codes.is_constant or codes.size <= _MOST_FOLDED,
    )
    return remembered(builder, result, Scaled((term._replace(codes=codes, zero=zero),)))


def dequantized(
    builder: Builder, q: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 1, block: int = 0
) -> Tensor:
    if zero and zero.declared != q.declared and q.stored not in _SHORT_RANGES and not q.is_constant:
        raise ValueError(f"its zero point is {zero.declared}, and its data {q.declared}")
    zero, scale = (spread(x, q.shape, axis, block) for x in (zero_of(builder, zero), scale))
    return floats_of(builder, Term(held(builder, q), zero, scale, block))


def _bounded(x: Expression) -> Expression:
    """A NaN gives the lowest integer, as in ONNX Runtime."""
    x = select(less(-_FAR, x), x, -_FAR)
    return apply("min", x, _FAR)


def _rounded(x: Expression, zero: Expression, low: int, high: int, dtype: DType) -> Expression:
    whole = apply("nearest", x)
    return cast(clamp(whole if zero == Constant(0, INT32) else add(whole, zero), low, high), dtype)


def quantized(
    builder: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    dtype: str,
    axis: int = 1,
    block: int = 0,
) -> Tensor:
    """`x` is a float, or else an int32."""
    own = DType(("uint8" if dtype[0] == "u" else "int8") if dtype in _SHORT_RANGES else dtype)
    if not own.is_integer or own.bits > 16:
        raise ValueError(f"{dtype} is no quantized type")
    stored = activation_type(builder) if dtype in (INT8, UINT8) and not x.is_constant else own
    low, high = map(int, _SHORT_RANGES.get(dtype, stored.range))
    zero = shifted(builder, zero_of(builder, zero), int(stored.range[0] - own.range[0]))
    zero, scale = (spread(each, x.shape, axis, block) for each in (zero, scale))
    scaled = behind(builder, x) if x.dtype.is_float and not (block or x.is_constant) else None
    if not (scaled and (q := _requantized(builder, scaled, scale, zero, low, high, stored))):
        q = builder.map(
            "quantize",
            lambda v, s, z: _rounded(_bounded(div(cast(v, FLOAT32), s)), z, low, high, stored),
            x,
            loaded(builder, scale),
            loaded(builder, zero),
        )
    return replace(retyped(builder, q, builder.constant(0, INT32), own)[0], declared=dtype)


def _requantized(
    builder: Builder, scaled: Scaled, scale: Tensor, zero: Tensor, low: int, high: int, to: DType
) -> Tensor | None:
    """Straight from integers, each times the ratio of the scales."""
    if any(term.block for term in scaled.terms):
        return None
    if scaled.is_clamped:  # rounding keeps the order, so the bounds may be quantized instead
        if not (_is_number(scale) and _is_number(zero) and 0 < scale.value.item() < math.inf):
            return None
        with np.errstate(over="ignore"):
            steps = np.rint(
                np.array([scaled.low, scaled.high], np.float32) / np.float32(scale.value.item())
            )
        low, high = map(int, np.clip(steps + zero.value.item(), low, high))
    ratios = [builder.map("ratio", div, compact(term.scale), scale) for term in scaled.terms]
    first, *others = scaled.terms
    if not others and first.codes.dtype == to and (low, high) == to.range:
        moved = builder.map("zero", sub, compact(first.zero), zero)
        if _is_all(ratios[0], 1) and _is_all(moved, 0):
            return first.codes
    reach, parts, constants = 0.0, list[Tensor](), list[Tensor]()
    for term, ratio in zip(scaled.terms, ratios, strict=True):
        own = term.codes, loaded(builder, term.zero), loaded(builder, ratio)
        if term.is_constant and ratio.is_constant and others:
            constants.append(builder.map("bias", _scaled, *map(compact, own)))
            reach += _largest(constants[-1])
        else:
            parts += own
            reach += _largest(ratio) * 2 ** min(term.codes.dtype.bits + 1, 31)

    def element(z: Expression, *values: Expression) -> Expression:
        terms = (_scaled(*values[at : at + 3]) for at in range(0, len(parts), 3))
        total = reduce(add, (*terms, *values[len(parts) :]))
        return _rounded(total if reach < _FAR else _bounded(total), z, low, high, to)

    return builder.map("requantize", element, loaded(builder, zero), *parts, *constants)


def _largest(x: Tensor) -> float:
    return float(np.abs(x.value).max()) if x.is_constant else math.inf


def _is_number(x: Tensor) -> bool:
    return x.is_constant and x.size == 1


def _is_all(x: Tensor, number: int) -> bool:
    return x.is_constant and bool(np.all(x.value == number))


def is_zero(x: Tensor) -> bool:
    return _is_all(compact(x), 0)


def _extremes(builder: Builder, x: Tensor) -> Tensor:
    """The largest element and the smallest one's negative, in one pass; neither is below 0.

    The bits of floats that are not negative have their order, and integers are quicker to compare.
    """
    x = builder.dense(builder.widened(x))
    shape, width = list(x.transpose(x.order).shape), 1
    while shape and (width == 1 or (not is_open(width, shape[-1]) and width < _SHORTEST_ROW)):
        width *= shape.pop()
    rows = x.transpose(x.order).reshape((math.prod(shape), width))

    def bits(row: Index, side: Index, column: Index) -> Expression:
        return apply("bit_xor", bitcast(rows(row, column), INT32), apply("shift_left", side, 31))

    peaks = builder.compute("peaks", (rows.shape[0], 2), bits, (), (width,), "max", "row")
    peaks = builder.reduce("peaks", peaks, [0], "max")
    return builder.map("peaks", lambda v: bitcast(apply("max", v, 0), FLOAT32), peaks).reshape((2,))


def dynamically_quantized(builder: Builder, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As uint8, over a range that holds 0 and all of `x`; and the scale and the zero point."""
    x = x.view(map(current, x.shape), lambda *at: at)
    extremes = _extremes(builder, x) if x.size else builder.constant([0, 0], FLOAT32)
    above, below = (extremes.part(0, side, 1).reshape(()) for side in (0, 1))
    scale = builder.map(
        "scale",
        lambda a, b: select(apply("eq", add(a, b), 0), 1, div(add(a, b), 255)),
        above,
        below,
    )
    zero = builder.map(
        "zero",
        lambda b, s: _rounded(_bounded(div(b, s)), Constant(0, INT32), 0, 255, UINT8),
        below,
        scale,
    )
    return quantized(builder, x, scale, zero, UINT8), scale, zero

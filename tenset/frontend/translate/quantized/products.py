"""Matrix products and convolutions of bytes, whose int32 sums are exact on every CPU.

The kernel multiplies the bytes as they are stored, and the zero points are taken out after it:

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)

For a constant b the second term is a constant, and for a symmetric one the third is 0.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tenset.frontend.builder import Builder, Element
from tenset.frontend.scaled import compact
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.convolution import convolved
from tenset.frontend.translate.elementwise import add, less, mul, select, sub
from tenset.frontend.translate.matmul import contracted
from tenset.frontend.translate.quantized.affine import is_zero, retyped
from tenset.frontend.translate.quantized.words import packed, words_of, words_of_taps
from tenset.frontend.translate.slides import Slide
from tenset.program.dots import DOTS, EACH_BYTE, GROUP, bytes_of, has_short_pairs
from tenset.program.dtype import INT8, INT32, UINT8, UINT32, DType
from tenset.program.expression import Constant, Expression, apply, bitcast, cast
from tenset.program.size import is_open


class Codes(NamedTuple):
    """Integers less a zero point, which is an int32 and broadcasts to them."""

    codes: Tensor
    zero: Tensor


def _int32(x: Expression) -> Expression:
    return cast(x, INT32)


def _symmetric(builder: Builder, b: Codes) -> Codes:
    """With a zero point of 0, where that is known to fit in a byte."""
    if (
        b.codes.is_constant
        and b.zero.is_constant
        and not (b.codes.dtype == INT8 and is_zero(b.zero))
    ):
        values = b.codes.value.astype(np.int16) - compact(b.zero).value.astype(np.int16)
        if values.min() >= -128 and values.max() <= 127:
            return Codes(builder.constant(values, INT8), builder.constant(0, INT32))
    return b


def _operands(builder: Builder, a: Codes, b: Codes, axis: int) -> tuple[str, Codes, Codes]:
    """The target's best dot product for them, and both in its types. `axis` is b's summed one."""
    b, dots = _symmetric(builder, b), builder.dots
    if "dot_uu" in dots and a.codes.dtype == b.codes.dtype == UINT8 and not is_zero(b.zero):
        return "dot_uu", a, b
    b = Codes(*retyped(builder, *b, INT8))
    name = next((each for each in ("dot_us", "dot_ss", "dot_folded") if each in dots), "dot_us")
    if name == "dot_folded" and b.codes.is_constant:
        grouped = bytes_of(packed(np.moveaxis(b.codes.value, axis, -1)), INT8)
        name = "dot_short" if has_short_pairs(grouped) else name
    return name, Codes(*retyped(builder, *a, DOTS[name].first)), b


def _column_offsets(
    builder: Builder,
    name: str,
    a_zero: Tensor,
    b: Tensor,
    axes: Sequence[int],
    shape: Sequence[int],
) -> Tensor:
    """What the kernel's sums would be if all of a were its zero point. b's sums take `shape`."""

    def total(term: Element) -> Tensor:
        return builder.reduce("sum", b, axes, term=term).reshape(shape)

    def folded(w: Expression) -> Expression:
        return mul(_int32(w), select(less(w, 0), -127, Constant(-128, INT32)))

    parts = [] if is_zero(a_zero) else [builder.map("offset", mul, compact(a_zero), total(_int32))]
    if name and DOTS[name].is_folded:
        parts.append(total(folded))
    if len(parts) == 2:
        return builder.map("offset", add, *parts)
    return parts[0] if parts else builder.constant(0, INT32)


def _less_rows(builder: Builder, sums: Tensor, b_zero: Tensor, rows: Tensor) -> Tensor:
    return builder.map("sum", lambda s, z, r: sub(s, mul(z, r)), sums, compact(b_zero), rows)


def integer_matmul(builder: Builder, a: Codes, b: Codes, order: Sequence[int] = ()) -> Codes:
    """As NumPy's, for two axes or more, and no size of 0. Neither zero may vary in one sum."""
    summed = b.codes.rank - 2
    name, a, b = _operands(builder, a, b, summed)
    words = words_of(builder, a.codes, a.codes.rank - 1), words_of(builder, b.codes, summed)
    sums = contracted(builder, *words, order, partial(apply, name))
    if not is_zero(b.zero):
        depth = a.codes.shape[-1]
        rows = builder.reduce("sum", a.codes, [a.codes.rank - 1], term=_int32)
        rows = builder.map("sum", lambda s, z: sub(s, mul(z, depth)), rows, compact(a.zero))
        sums = _less_rows(builder, sums, b.zero, rows)
    shape = (*b.codes.shape[:-2], 1, b.codes.shape[-1])
    return Codes(sums, _column_offsets(builder, name, a.zero, b.codes, [summed], shape))


def integer_conv(builder: Builder, x: Codes, w: Codes, slides: Sequence[Slide]) -> Codes:
    """For one zero point of x, and one for each filter at most."""
    (filters, depth), rank = w.codes.shape[:2], x.codes.rank
    shape = (1, filters, *[1] * (rank - 2))
    w, x = _symmetric(builder, w), x._replace(zero=compact(x.zero).reshape(()))
    is_grouped = x.codes.shape[1] != depth
    if is_grouped and (is_open(depth) or depth % GROUP or not is_zero(w.zero)):
        name, w = "", w._replace(codes=_centered(builder, w))
        fill = _fill(x.zero, x.codes.dtype)
        sums = convolved(builder, x.codes, w.codes, slides, fill, _widened_product)
    else:
        by_taps = depth == 1 and not is_open(slides[-1].kernel)
        axis = rank - 1 if by_taps else 1
        name, x, w = _operands(builder, x, w, axis)
        if by_taps:
            data, steps = words_of_taps(builder, x.codes, slides, _fill(x.zero, x.codes.dtype))
        else:
            data, steps = words_of(builder, x.codes, 1, (0, *range(2, rank), 1)), [*slides]
        weight, fill = words_of(builder, w.codes, axis), _fill(x.zero, UINT32)
        sums = convolved(builder, data, weight, steps, fill, lambda a, b, _: apply(name, a, b))
        if not is_zero(w.zero):
            zeros = compact(w.zero).reshape((1, compact(w.zero).size, *shape[2:]))
            sums = _less_rows(builder, sums, zeros, _window_sums(builder, x, slides))
    return Codes(sums, _column_offsets(builder, name, x.zero, w.codes, range(1, rank), shape))


def _centered(builder: Builder, w: Codes) -> Tensor:
    if is_zero(w.zero):
        return w.codes
    return builder.map("centered", lambda q, z: cast(sub(_int32(q), z), DType.INT16), *w)


def _widened_product(a: Expression, b: Expression, _: object) -> Expression:
    return mul(_int32(a), _int32(b))


def _fill(zero: Tensor, dtype: DType) -> Expression:
    """Padding stands for 0, so it holds the zero point: in each byte, if it is of words."""
    if zero.is_constant:
        number = int(zero.value.item())
        return Constant((number & 0xFF) * EACH_BYTE if dtype == UINT32 else number, dtype)
    if dtype != UINT32:
        return cast(zero(), dtype)
    return mul(bitcast(apply("bit_and", zero(), 0xFF), UINT32), EACH_BYTE)


def _window_sums(builder: Builder, x: Codes, slides: Sequence[Slide]) -> Tensor:
    depth = x.codes.shape[1]
    pixels = builder.reduce("sum", x.codes, [1], term=_int32)
    pixels = builder.map("sum", lambda s, z: sub(s, mul(z, depth)), pixels, x.zero)
    taps = builder.constant(1, INT32).broadcast((1, 1, *(slide.kernel for slide in slides)))
    return convolved(builder, pixels, taps, slides, 0, lambda a, *_: a)

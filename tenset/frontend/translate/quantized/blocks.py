"""Products of floats and packed weights of 2, 4 or 8 bits, with a scale for each block of a column.

The weights stay packed, and kernels unpack them in registers: into floats, or into the bytes of dot
products, for which each block of a row is quantized first.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenset.frontend.builder import Builder, Element
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.elementwise import add, div, less, mul, select, sub
from tenset.frontend.translate.quantized.words import packed, words_of
from tenset.program.dots import EACH_BYTE, GROUP
from tenset.program.dtype import FLOAT32, INT8, INT32, UINT32, DType
from tenset.program.expression import Constant, Expression, apply, bitcast, cast
from tenset.program.graph import compute
from tenset.program.index import Index

_RUN = 32  # terms that are summed in integers before they are scaled, if a block has so many
_WHOLE = 1 << 23  # as a float, its low bits are those of the whole number that is added to it


class Blocks(NamedTuple):
    """weight[k, j] = (codes[j, b, k % length] - zeros[j, b]) * scales[j, b], for b = k // length"""

    codes: np.ndarray  # uint8; past the last k they may be anything
    bits: int
    zeros: np.ndarray  # of floats, or else of uint8
    scales: Tensor


def _joined(codes: np.ndarray, bits: int) -> np.ndarray:
    """Codes along the last axis as one byte, the first lowest."""
    joined = codes[..., 0].copy()
    for place in range(1, codes.shape[-1]):
        joined |= codes[..., place] << bits * place
    return joined


def _blocks_of_rows(builder: Builder, a: Tensor, count: int, length: int) -> Tensor:
    depth = a.shape[-1]
    rows = builder.affine(a.reshape((math.prod(a.shape[:-1]), depth)))
    if depth != count * length:
        rows = builder.compute(
            "copy",
            (rows.shape[0], count * length),
            lambda i, k: apply("if", less(k, depth), rows(i, k), 0),
        )
    return rows


def _zeros(builder: Builder, zeros: np.ndarray) -> Tensor:
    is_uniform = np.all(zeros == zeros.flat[0])
    return builder.constant(zeros.flat[0] if is_uniform else zeros).broadcast(zeros.shape)


def _product(
    builder: Builder, rows: int, columns: int, term: Element, over: Sequence[int]
) -> Tensor:
    axes = " ".join(["block", "run", "place"][: len(over)])
    return builder.add(compute("dense", (rows, columns), term, "i j", over, axes), "matmul")


def float_product(builder: Builder, a: Tensor, weight: Blocks) -> Tensor:
    """A block must be whole words."""
    (columns, count, length), bits = weight.codes.shape, weight.bits
    rows, zeros = _blocks_of_rows(builder, a, count, length), _zeros(builder, weight.zeros)
    codes = _joined(weight.codes.reshape(columns, count, -1, 8 // bits), bits)
    words, per_word = builder.constant(packed(codes)), 32 // bits

    def term(i: Index, j: Index, block: Index, run: Index, place: Index) -> Expression:
        code = apply("shift_right", words(j, block, run), place * bits)
        code, zero = apply("bit_and", code, (1 << bits) - 1), zeros(j, block)
        if zero.dtype.is_float:
            centered = sub(cast(bitcast(code, INT32), FLOAT32), zero)
        else:  # an `or` does the conversion
            centered = sub(_plus_whole(code), _plus_whole(cast(zero, UINT32)))
        data = rows(i, block * length + run * per_word + place)
        return mul(data, mul(centered, weight.scales(j, block)))

    result = _product(builder, rows.shape[0], columns, term, (count, length // per_word, per_word))
    return result.reshape((*a.shape[:-1], columns))


def _plus_whole(code: Expression) -> Expression:
    return bitcast(apply("bit_or", code, int(np.float32(_WHOLE).view(np.uint32))), FLOAT32)


def _quantized_blocks(builder: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis: bytes from -127 to 127, and the magnitude that 127 stands for."""
    peaks = builder.reduce(  # a float's bits have its order, and a NaN's are the largest
        "peaks", x, [2], "max", lambda v: apply("bit_and", bitcast(v, INT32), (1 << 31) - 1)
    )
    peaks = builder.map("peaks", lambda v: bitcast(v, FLOAT32), peaks)

    def code(v: Expression, peak: Expression) -> Expression:
        v = mul(v, div(127, peak))  # which is no number for a block of zeros
        return cast(apply("nearest", select(less(apply("abs", v), 128), v, 0)), INT8)

    return builder.map("quantize", code, x, peaks), peaks


def integer_product(builder: Builder, a: Tensor, weight: Blocks) -> Tensor:
    """For integer zeros, and blocks of a power of two from 16 on.

    One iteration sums a run in integers, and adds it to a float. Each of its words of weights comes
    from a tensor of its own, a *plane*, as a kernel can pack only what it reads in one place.
    """
    (columns, count, length), bits = weight.codes.shape, weight.bits
    run, per_byte = min(length, _RUN), 8 // bits
    runs, codes, zeros = length // run, weight.codes, weight.zeros
    rows = _blocks_of_rows(builder, a, count, length)
    x, peaks = _quantized_blocks(builder, rows.reshape((rows.shape[0], count, length)))
    x = x.reshape((rows.shape[0], count, runs, run))
    name = next((x for x in ("dot_us", "dot_ss", "dot_nibbles") if x in builder.dots), "dot_us")
    if name == "dot_ss" and bits == 8:
        codes, zeros = codes ^ 128, (zeros ^ 128).view(np.int8)
    # Byte b of a plane's word has the b-th code of each of `per_byte` groups.
    groups = codes.reshape(columns, count, runs, -1, per_byte, GROUP).swapaxes(-1, -2)
    joined = packed(_joined(groups, bits))[..., 0]
    planes = [builder.constant(joined[..., each]) for each in range(joined.shape[-1])]
    data, zero_points = words_of(builder, x, 3), _zeros(builder, zeros)
    sums = builder.reduce("sum", x, [3], term=lambda v: cast(v, INT32))
    is_uniform = zero_points.window.size == 1
    factor = -int(zeros.flat[0]) if is_uniform else -1
    sums = builder.map(
        "sum", lambda v: cast(mul(v, factor), INT32 if is_uniform else DType.INT16), sums
    )

    def added(
        total: Expression, shift: int, mask: int, i: Index, j: Index, *at: Index
    ) -> Expression:
        for group in range(run // GROUP):
            word, by = planes[group // per_byte](j, *at), group % per_byte * bits + shift
            word = apply("shift_right", word, by) if by else word
            word = apply("bit_and", word, mask * EACH_BYTE) if mask < 0xFF else word
            total = add(total, apply(name, word, data(i, *at, Index(group))))
        return total

    def term(i: Index, j: Index, block: Index, run: Index) -> Expression:
        total, at = sums(i, block, run, Index()), (i, j, block, run)
        if not is_uniform:
            total = mul(cast(total, INT32), cast(zero_points(j, block), INT32))
        if name == "dot_nibbles" and bits == 8:  # in halves, which cannot saturate
            high = added(Constant(0, INT32), 4, 0xFF, *at)
            total = add(total, apply("shift_left", high, 4))
        total = added(total, 0, (1 << bits) - 1, *at)
        return mul(cast(total, FLOAT32), mul(peaks(i, block, Index()), weight.scales(j, block)))

    result = _product(builder, rows.shape[0], columns, term, (count, runs))
    return builder.map("scale", lambda v: v * (1 / 127), result).reshape((*a.shape[:-1], columns))

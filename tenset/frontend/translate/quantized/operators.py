"""The operators that take or give quantized tensors."""

from dataclasses import replace

import numpy as np

from tenset.frontend.facts import require, require_equal
from tenset.frontend.ports import dtype_name
from tenset.frontend.scaled import Term
from tenset.frontend.tensor import Tensor, broadcast_shape
from tenset.frontend.translate.convolution import conv_slides
from tenset.frontend.translate.elementwise import mul, scale_and_shift, sub
from tenset.frontend.translate.gather import take
from tenset.frontend.translate.matmul import of_vectors_too
from tenset.frontend.translate.movement import concatenate
from tenset.frontend.translate.quantized.affine import (
    dequantized,
    dynamically_quantized,
    floats_of,
    is_zero,
    quantized,
    spread,
    zero_of,
)
from tenset.frontend.translate.quantized.blocks import Blocks, float_product, integer_product
from tenset.frontend.translate.quantized.products import Codes, integer_conv, integer_matmul
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import INT32, UINT8

_INTEGER_LEVEL = 4  # of accuracy


def _blocking(site: Site) -> tuple[int, int]:
    return site.attribute("axis", 1), site.attribute("block_size", 0)


def _quantize(site: Site) -> Tensor:
    zero, code = site.optional(2), site.attribute("output_dtype", 0)
    dtype = zero.declared if zero else dtype_name(code) if code else UINT8
    return quantized(site.builder, site[0], site[1], zero, dtype, *_blocking(site))


def _dequantize(site: Site) -> Tensor:
    result = dequantized(site.builder, site[0], site[1], site.optional(2), *_blocking(site))
    code = site.attribute("output_dtype", 0)
    return replace(result, declared=dtype_name(code) if code else site[1].declared)


def _bytes(x: Tensor) -> Tensor:
    if not (x.dtype.is_integer and x.dtype.bits == 8):
        raise ValueError(f"it takes int8 or uint8, not {x.declared}")
    return x


def _exact(site: Site, sums: Codes) -> Tensor:
    return sums.codes if is_zero(sums.zero) else site.builder.map("sum", sub, *sums)


def _for_matrix(x: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """A scale or a zero point: one, or one for each row or column. `axis` is from the end."""
    if x.size == 1 or x.rank == 1:
        return spread(x, matrix.shape, axis, 0)
    why = f"a scale or zero point of shape {list(x.shape)} does not fit {list(matrix.shape)}"
    require(x.rank <= matrix.rank and x.shape[-3 - axis] == 1, why)
    x.broadcast(matrix.shape)
    return x


def matmul_sums(site: Site, a: Tensor, za: Tensor | None, b: Tensor, zb: Tensor | None) -> Codes:
    builder = site.builder
    why = f"{list(a.shape)} cannot be multiplied by {list(b.shape)}"
    require_equal(a.shape[-1], b.shape[-2], why)
    if not (a.size and b.size):
        shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return Codes(builder.constant(0, INT32).broadcast(shape), zero_of(builder, None))
    left = Codes(_bytes(a), _for_matrix(zero_of(builder, za), a, -2))
    return integer_matmul(builder, left, Codes(_bytes(b), _for_matrix(zero_of(builder, zb), b, -1)))


def _matmul_integer(site: Site) -> Tensor:
    def product(a: Tensor, b: Tensor) -> Tensor:
        return _exact(site, matmul_sums(site, a, site.optional(2), b, site.optional(3)))

    return of_vectors_too(product, site[0], site[1])


def _requantized(site: Site, sums: Codes, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    builder = site.builder
    result = floats_of(builder, Term(*sums, builder.map("scale", mul, a_scale, b_scale)))
    require(site[6].size == site[7].size == 1, "its output has more than one scale or zero point")
    return quantized(builder, result, site[6], site[7], site[7].declared)


def _qlinear_matmul(site: Site) -> Tensor:
    def product(a: Tensor, b: Tensor) -> Tensor:
        scales = _for_matrix(site[1], a, -2), _for_matrix(site[4], b, -1)
        return _requantized(site, matmul_sums(site, a, site[2], b, site[5]), *scales)

    return of_vectors_too(product, site[0], site[3])


def _conv_sums(site: Site, x: Tensor, zx: Tensor | None, w: Tensor, zw: Tensor | None) -> Codes:
    builder, slides = site.builder, conv_slides(replace(site, inputs=[x, w]))
    if not (x.size and w.size):
        shape = (x.shape[0], w.shape[0], *(slide.outputs for slide in slides))
        return Codes(builder.constant(0, INT32).broadcast(shape), zero_of(builder, None))
    require(not zx or zx.size == 1, "its input has more than one zero point")
    weight = Codes(_bytes(w), spread(zero_of(builder, zw), w.shape, 0, 0))
    return integer_conv(builder, Codes(_bytes(x), zero_of(builder, zx)), weight, slides)


def _conv_integer(site: Site) -> Tensor:
    return _exact(site, _conv_sums(site, site[0], site.optional(2), site[1], site.optional(3)))


def _qlinear_conv(site: Site) -> Tensor:
    sums = _conv_sums(site, site[0], site[2], site[3], site[5])
    shape = sums.codes.shape
    if bias := site.optional(8):
        zero = site.builder.map("offset", sub, sums.zero, spread(bias, shape, 1, 0))
        sums = sums._replace(zero=zero)
    return _requantized(site, sums, site[1].reshape(()), spread(site[4], shape, 1, 0))


def _unpacked(site: Site, number: int, name: str, rows: int, count: int) -> np.ndarray:
    """The first `count` codes of each row of bytes."""
    bits, stored = site.attribute("bits", 4), site.value(number, name)
    if stored.dtype != np.uint8 or stored.size != rows * -(-count * bits // 8):
        raise ValueError(f"its input `{name}`, {stored.dtype} {list(stored.shape)}, does not fit")
    codes = stored.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(
        2**bits - 1
    )
    return codes.reshape(rows, -1)[:, :count]


def _matmul_n_bits(site: Site) -> Tensor:
    builder, a, bits = site.builder, site[0], site.attribute("bits", 4)
    depth, columns, length = (site.attribute(name) for name in ("K", "N", "block_size"))
    require(bits in (2, 4, 8), f"it has {bits} bits, not 2, 4 or 8")
    require(length >= 16 and not length & length - 1, f"its block size is {length}")
    require(a.rank > 0 and a.dtype.is_float, f"its input is {a.declared} {list(a.shape)}")
    require_equal(a.shape[-1], depth, f"shape {list(a.shape)} does not have {depth} columns")
    if not (a.size and columns):
        result = builder.constant(0, a.dtype).broadcast((*a.shape[:-1], columns))
        return scale_and_shift(builder, result, None, site.optional(5))
    count = -(-depth // length)
    codes = _unpacked(site, 1, "B", columns * count, length).reshape(columns, count, length)
    zeros, given = np.full((columns, count), 1 << bits - 1, np.uint8), site.optional(3)
    if given and given.dtype.is_float:
        zeros = site.value(3, "zero_points").reshape(zeros.shape)
    elif given:
        zeros = _unpacked(site, 3, "zero_points", *zeros.shape)
    weight = Blocks(codes, bits, zeros, site[2].reshape(zeros.shape))
    is_integer = site.attribute("accuracy_level", 0) == _INTEGER_LEVEL and zeros.dtype == np.uint8
    if site.optional(4):
        (a, weight), is_integer = _regrouped(site, weight, depth), False
    result = (integer_product if is_integer else float_product)(builder, a, weight)
    return scale_and_shift(builder, result, None, site.optional(5))


def _regrouped(site: Site, weight: Blocks, depth: int) -> tuple[Tensor, Blocks]:
    """`g_idx` names each row's block. Both operands are put in the order of those blocks. If they
    differ in size, a column of zeros fills each up to the longest."""
    columns, count, length = weight.codes.shape
    groups = site.value(4, "g_idx").reshape(-1)[:depth]
    require(
        len(groups) == depth and 0 <= groups.min() <= groups.max() < count,
        "its `g_idx` does not fit",
    )
    members = [np.flatnonzero(groups == block) for block in range(count)]
    length *= -(-max(map(len, members)) // length)
    order = np.concatenate(
        [np.pad(x, (0, length - len(x)), constant_values=depth) for x in members]
    )
    codes = weight.codes.reshape(columns, -1).take(order, 1, mode="clip")
    builder, a, last = site.builder, site[0], site[0].rank - 1
    if len(order) > depth:
        a = concatenate(
            builder, [a, builder.constant(0, a.dtype).broadcast((*a.shape[:-1], 1))], last
        )
    a = take(builder, a, builder.constant(order), last)
    return a, weight._replace(codes=codes.reshape(columns, count, length))


TRANSLATORS: dict[str, Translator] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda site: dynamically_quantized(site.builder, site[0]),
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
}

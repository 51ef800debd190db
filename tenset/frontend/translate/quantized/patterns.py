"""Float operators on dequantized tensors, as QDQ graphs have them. Each works on the integers where
it can, and else gives None, which leaves the node to its float translator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.scaled import Scaled, Term, compact, varying_axes
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.convolution import conv_slides, convolved
from tenset.frontend.translate.elementwise import add, mul, sub
from tenset.frontend.translate.gather import take
from tenset.frontend.translate.packed_gather import gather_codes
from tenset.frontend.translate.quantized.affine import (
    behind,
    bytes_behind,
    floats_of,
    remembered,
    retyped,
)
from tenset.frontend.translate.quantized.blocks import Blocks, float_product
from tenset.frontend.translate.quantized.products import Codes, integer_conv, integer_matmul
from tenset.frontend.translate.quantized.words import bytes_in, words_of
from tenset.frontend.translate.site import Site, Translator, Value
from tenset.program.dots import GROUP
from tenset.program.dtype import FLOAT32, INT8, INT32, UINT8
from tenset.program.expression import Expression, cast
from tenset.program.index import Index
from tenset.program.size import is_open

_MOST_TERMS, _MOST_BIAS = 28_000, 1 << 28  # of a sum that surely fits in an int32
_LEAST_TIED = 1 << 16  # bytes of a table, under which a second copy does not matter
_MOST_ADDED = 2  # tensors of integers that one requantization reads

Pattern = Callable[[Site, Translator], Tensor | Sequence[Value] | None]


def _codes(term: Term) -> Codes:
    return Codes(term.codes, compact(term.zero))


def _fits(terms: int) -> bool:
    return is_open(terms) or terms <= _MOST_TERMS


def matmul_of_codes(builder: Builder, a: Tensor, b: Tensor, order: Sequence[int]) -> Tensor | None:
    left, right = bytes_behind(builder, a), bytes_behind(builder, b)
    if not right:
        return None
    is_summed = (
        left and a.rank - 1 not in left.varying_axes and b.rank - 2 not in right.varying_axes
    )
    if left and is_summed and _fits(a.shape[-1]):
        sums = integer_matmul(builder, _codes(left), _codes(right), order)
        scale = builder.map("scale", mul, compact(left.scale), compact(right.scale))
        return floats_of(builder, Term(*sums, scale, is_product=True))
    weight = _blocks_of(builder, right) if b.rank == 2 else None
    return float_product(builder, a, weight) if weight else None


def _blocks_of(builder: Builder, term: Term) -> Blocks | None:
    """Of a constant matrix, in as few bits as its codes need."""
    if not term.is_constant or is_open(*term.codes.shape):
        return None
    (depth, columns), values = term.codes.shape, term.codes.value.T
    zeros = compact(term.zero).value
    low, high = (int(f(g(values), g(zeros))) for f, g in ((min, np.min), (max, np.max)))
    bits = 4 if high - low < 16 else 8
    length = term.block if 0 in term.varying_axes else depth + -depth % (32 // bits)
    if not length or length % (32 // bits):
        return None
    count = -(-depth // length)
    zero, scale = (x.part(0, 0, count, length).transpose((1, 0)) for x in (term.zero, term.scale))
    if term.block and any(_changes_within(x, length) for x in (term.zero, term.scale)):
        return None  # its blocks lie along the columns, or a slice has cut them
    codes = np.pad((values.astype(np.int16) - low).astype(np.uint8), [(0, 0), (0, -depth % length)])
    scales = builder.copy(compact(scale)).broadcast(scale.shape)
    zeros = (zero.value - low).astype(np.uint8)
    return Blocks(codes.reshape(columns, count, length), bits, zeros, scales)


def _changes_within(x: Tensor, length: int) -> bool:
    return x.view(x.shape, lambda k, j: (k // length * length, j)).offset != x.offset


def _conv(site: Site, plain: Translator) -> Tensor | None:
    builder, bias = site.builder, site.optional(2)
    x, w = bytes_behind(builder, site[0]), bytes_behind(builder, site[1])
    if not w or w.varying_axes - {0} or not site[0].size:
        return None
    slides, rank = conv_slides(site), site[0].rank
    if x and not x.varying_axes and _fits(math.prod(site[1].shape[1:])):
        sums = integer_conv(builder, _codes(x), _codes(w), slides)
        scales = compact(w.scale).reshape((compact(w.scale).size,)).along(1, rank)
        scale = builder.map("scale", mul, compact(x.scale), scales)
        result = floats_of(builder, Term(*sums, scale, is_product=True))
    elif w.codes.is_constant and site[0].dtype == FLOAT32:

        def term(data: Expression, code: Expression, f: Index) -> Expression:
            zero, scale = (each(f, *[Index()] * (rank - 1)) for each in (w.zero, w.scale))
            return mul(data, mul(cast(sub(cast(code, INT32), zero), FLOAT32), scale))

        result = convolved(builder, site[0], w.codes, slides, 0, term)
    else:
        return None
    return added(builder, result, bias.along(1, rank)) if bias else result


def added(builder: Builder, a: Tensor, b: Tensor) -> Tensor:
    """A bias at the scale of a product's sums is added to those."""
    first, second, total = behind(builder, a), behind(builder, b), builder.map("add", add, a, b)
    if not (first and second) or first.is_clamped or second.is_clamped:
        return total
    terms = first.terms + second.terms
    if len(terms) == 2:
        terms = _biased(builder, *terms) or _biased(builder, *terms[::-1]) or terms
    if len(terms) == 1:
        return floats_of(builder, terms[0])
    is_short = sum(not term.is_constant for term in terms) <= _MOST_ADDED
    return remembered(builder, total, Scaled(terms)) if is_short else total


def _biased(builder: Builder, sums: Term, bias: Term) -> tuple[Term, ...]:
    """Quantizers give a dead channel a bias next to the type's limit. That stays a term."""
    codes, zero, scale = map(compact, (bias.codes, bias.zero, bias.scale))
    pairs = zip(bias.codes.shape[::-1], sums.codes.shape[::-1], strict=False)
    if not (
        sums.codes.dtype == codes.dtype == INT32
        and bias.is_constant
        and codes.rank <= sums.codes.rank
        and all(own in (1, size) for own, size in pairs)
        and sums.is_product
        and (own := compact(sums.scale)).is_constant
        and np.allclose(scale.value, own.value, 1e-6, 0)
    ):
        return ()
    steps = codes.value.astype(np.int64) - zero.value
    rest = np.where(np.abs(steps) > _MOST_BIAS, steps, 0)
    offset = builder.map("offset", sub, compact(sums.zero), builder.constant(steps - rest, INT32))
    remainder = Term(builder.constant(rest, INT32), builder.constant(0, INT32), scale)
    return sums._replace(zero=offset, is_product=False), *[remainder] * bool(rest.any())


def _add(site: Site, plain: Translator) -> Tensor | None:
    is_known = all(behind(site.builder, x) for x in site.tensors) and site[0].dtype.is_float
    return added(site.builder, site[0], site[1]) if is_known else None


def _clamped(site: Site, plain: Translator) -> Tensor | None:
    """Relu and Clip. Their bounds are what they make of the infinities."""
    builder, scaled = site.builder, site[0].dtype.is_float and behind(site.builder, site[0])
    bounds = [x for x in site.inputs[1:] if isinstance(x, Tensor)]
    if not scaled or site[0].is_constant or not all(x.is_constant for x in bounds):
        return None
    ends = builder.constant([scaled.low, scaled.high], FLOAT32)
    result, limits = plain(site), plain(replace(site, inputs=[ends, *site.inputs[1:]]))
    assert isinstance(result, Tensor) and isinstance(limits, Tensor)
    low, high = limits.value.tolist()
    return remembered(builder, result, Scaled(scaled.terms, low, high)) if low <= high else result


def _max_pool(site: Site, plain: Translator) -> Sequence[Value] | None:
    x = site[0].dtype.is_float and bytes_behind(site.builder, site[0])
    if not x or x.varying_axes or any(site.node.output[1:]):
        return None
    if not (x.scale.data is not None and 0 < compact(x.scale).value.item() < math.inf):
        return None
    (peaks,) = plain(replace(site, inputs=[x.codes]))  # type: ignore[misc]
    assert isinstance(peaks, Tensor)
    return [floats_of(site.builder, Term(peaks, compact(x.zero), compact(x.scale)))]


def _gather(site: Site, plain: Translator) -> Tensor | None:
    """Rows of a table are taken before they are dequantized."""
    builder, axis = site.builder, site.axis(0)
    if site[0].dtype in (INT8, UINT8):
        return _rows(builder, site[0], site[1], axis)
    x = site[0].dtype.is_float and bytes_behind(builder, site[0])
    if not x or site[1].is_constant or not site[1].size:
        return None
    if (rows := gather_codes(builder, x, site[1], axis)) or x.block:
        return rows

    def taken(each: Tensor) -> Tensor:
        each = compact(each)
        if axis in varying_axes(each):
            return take(builder, each, site[1], axis)
        return each.reshape((*each.shape[:axis], *[1] * site[1].rank, *each.shape[axis + 1 :]))

    codes = _rows(builder, x.codes, site[1], axis)
    return floats_of(builder, Term(codes, taken(x.zero), taken(x.scale)))


def _rows(builder: Builder, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    """A table of bytes is kept as a product would keep it, so that a tied one is stored once."""
    is_table = table.is_constant and table.rank == 2 and axis == 0 and table.size >= _LEAST_TIED
    if not is_table or table.shape[1] % GROUP or indices.is_constant or not indices.size:
        return take(builder, table, indices, axis)
    zero = builder.constant(0, INT32)
    words = words_of(builder, retyped(builder, table, zero, INT8)[0], 1)
    rows = take(builder, words, indices, 0)
    if rows.data is not None or not rows.is_contiguous:
        return take(builder, table, indices, axis)
    return retyped(builder, bytes_in(rows, INT8), zero, table.dtype)[0]


PATTERNS: dict[str, Pattern] = {
    "Add": _add,
    "Clip": _clamped,
    "Conv": _conv,
    "Gather": _gather,
    "MaxPool": _max_pool,
    "Relu": _clamped,
}

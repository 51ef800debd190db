"""Gather from a table that is quantized by block. Only the elements that are taken are unpacked."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.facts import require, require_equal
from tenset.frontend.scaled import Term, compact
from tenset.frontend.tensor import Shape, Tensor, put
from tenset.frontend.translate.elementwise import mul, sub
from tenset.frontend.translate.indices import checked
from tenset.program.dtype import FLOAT32, INT32
from tenset.program.expression import Expression, apply, cast
from tenset.program.index import Index
from tenset.program.size import ceil_divide, equal, is_open

_NARROW_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}


class Packed(NamedTuple):
    """Integers. Narrow ones share a byte along the last axis, the first in its low bits."""

    words: Tensor
    shape: Shape  # of the integers
    bits: int
    is_signed: bool = False  # for narrow ones

    def __call__(self, *at: Expression) -> Expression:
        """As an int32."""
        if self.bits >= 8:
            return cast(self.words(*at), INT32)
        count, sign = 8 // self.bits, 1 << self.bits - 1
        byte = cast(self.words(*at[:-1], _quotient(at[-1], count)), INT32)
        place = at[-1] % count if isinstance(at[-1], Index) else apply("bit_and", at[-1], count - 1)
        field = apply("bit_and", apply("shift_right", byte, mul(place, self.bits)), 2 * sign - 1)
        return sub(apply("bit_xor", field, sign), sign) if self.is_signed else field


def packed(builder: Builder, x: Tensor) -> Packed:
    """A tensor of any integer type. One of under 8 bits is a constant, with a byte for each."""
    if not (bits := _NARROW_BITS.get(x.stored)):
        if not x.dtype.is_integer:
            raise ValueError(f"its table is {x.dtype}, not integers")
        return Packed(builder.dense(x), x.shape, x.dtype.bits)
    count, fields = 8 // bits, x.value.view(np.uint8)
    words = np.zeros((*x.shape[:-1], ceil_divide(x.shape[-1], count)), np.uint8)
    for place in range(count):
        part = fields[..., place::count] & (1 << bits) - 1
        words[..., : part.shape[-1]] |= part << place * bits
    return Packed(builder.constant(words), x.shape, bits, x.stored.startswith("int"))


def _quotient(index: Expression, divisor: int) -> Expression:
    return index // divisor if isinstance(index, Index) else apply("div", index, divisor)


def gather_blocks(
    builder: Builder,
    table: Packed,
    scale: Tensor,
    zero: Packed | int,
    indices: Tensor,
    axis: int,
    block_axis: int,
    block: int,
) -> Tensor:
    """Gather along `axis` of `(table - zero) * scale`, in float32. Both axes count from the front.
    Each `block` elements along `block_axis` share a scale and a zero point."""
    require(block > 0, f"its block_size is {block}")
    blocks = put(table.shape, block_axis, ceil_divide(table.shape[block_axis], block))
    _require_one_for_each(blocks, "scales", scale.shape)
    if isinstance(zero, Packed):
        _require_one_for_each(blocks, "zero points", zero.shape)
    shape, end = put(table.shape, axis, *indices.shape), axis + indices.rank
    if 0 in shape:
        return builder.empty(shape, FLOAT32)
    if not table.shape[axis]:
        require(equal(indices.size, 0), "it indexes an empty tensor")
        return builder.constant(0, FLOAT32).broadcast(shape)
    index, scale = checked(builder, indices, table.shape[axis]), builder.dense(scale)

    def element(*at: Index) -> Expression:
        place = (*at[:axis], index(*at[axis:end]), *at[end:])
        shared = put(place, block_axis, _quotient(place[block_axis], block))
        steps = sub(table(*place), zero(*shared) if isinstance(zero, Packed) else zero)
        return mul(cast(steps, FLOAT32), scale(*shared))

    return builder.compute("gather", shape, element)


def gather_codes(builder: Builder, term: Term, indices: Tensor, axis: int) -> Tensor | None:
    """Gather of a dequantized constant, in as few bits as its codes need. None where its scales
    are in no blocks, and a byte for each code is no waste."""
    if not term.is_constant or is_open(*term.codes.shape):
        return None
    codes, zeros = term.codes.value, compact(term.zero).value
    low, high = int(min(codes.min(), zeros.min())), int(max(codes.max(), zeros.max()))
    dtype = "uint4" if high - low < 16 else "uint8"
    lengths = {at: term.block or size for at, size in enumerate(codes.shape)}
    fitting = [
        at for at in lengths if all(_is_even(x, at, lengths[at]) for x in (term.zero, term.scale))
    ]
    if not fitting or (dtype == "uint8" and not term.block):
        return None
    along = max(fitting, key=codes.shape.__getitem__)
    block = lengths[along]
    zero, scale = (
        x.part(along, 0, ceil_divide(codes.shape[along], block), block)
        for x in (term.zero, term.scale)
    )

    def narrowed(values: np.ndarray) -> Packed:
        return packed(builder, builder.constant((values.astype(np.int16) - low).astype(dtype)))

    zero_points = narrowed(zero.value) if np.ptp(zeros) else int(zeros.flat[0]) - low
    return gather_blocks(builder, narrowed(codes), scale, zero_points, indices, axis, along, block)


def _is_even(x: Tensor, axis: int, block: int) -> bool:
    """Whether each block of this view along that axis is one element."""
    return x.view(x.shape, lambda *at: put(at, axis, at[axis] // block * block)).offset == x.offset


def _require_one_for_each(blocks: Sequence[int], name: str, shape: Shape) -> None:
    why = f"its {name} are {list(shape)}, and its blocks {list(blocks)}"
    require(len(shape) == len(blocks), why)
    for own, size in zip(shape, blocks, strict=True):
        require_equal(own, size, why)

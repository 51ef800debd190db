"""Operators that look quantized weights up in a table, and compute in floats."""

from dataclasses import replace

import numpy as np

from tenset.frontend.facts import require, require_equal
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.delegation import standard
from tenset.frontend.translate.microsoft.normalization import embed_layer_norm
from tenset.frontend.translate.microsoft.qlinear import bytes_at, scalar
from tenset.frontend.translate.packed_gather import Packed, gather_blocks, packed
from tenset.frontend.translate.quantized.affine import dequantized
from tenset.frontend.translate.site import Site, Translator, from_front
from tenset.program.size import ceil_divide

# What each of bitsandbytes' 16 codes stands for, by `quant_type`: FP4, and NF4.
_FP4_SIZES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_CODES = {
    0: (*_FP4_SIZES, *(-size for size in _FP4_SIZES)),
    1: (
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ),
}


def _gather_block_quantized(site: Site) -> Tensor:
    builder, data, scale, zero = site.builder, site[0], site[2], site.optional(3)
    axis = from_front(site.attribute("gather_axis", 0), data.rank)
    block_axis = from_front(site.attribute("quantize_axis", 1), data.rank)
    require(scale.rank == data.rank, f"its scales are {list(scale.shape)}, for {list(data.shape)}")
    if zero and zero.stored != data.stored:
        raise ValueError(f"its zero points are {zero.stored}, and its table {data.stored}")
    if data.stored == "uint8":
        table, zeros = _in_bytes(site)
    else:
        table, zeros = packed(builder, data), packed(builder, zero) if zero else 0
    block = site.attribute("block_size", 128)
    return gather_blocks(builder, table, scale, zeros, site[1], axis, block_axis, block)


def _in_bytes(site: Site) -> tuple[Packed, Packed | int]:
    """A table that its file has packed, and its zero points, which are by default the middle."""
    data, blocks, bits = site.builder.dense(site[0]), site[2].shape[-1], site.attribute("bits", 4)
    require(bits in (2, 4, 8), f"it has {bits} bits, not 2, 4 or 8")
    count, last = 8 // bits, data.rank - 1
    table = Packed(data, put(data.shape, last, data.shape[last] * count), bits)
    if not (zero := site.optional(3)):
        return table, 1 << bits - 1
    why = f"its zero points are {list(zero.shape)}, and its scales {list(site[2].shape)}"
    require(zero.rank == data.rank, why)
    require_equal(zero.shape[last], ceil_divide(blocks, count), why)
    return table, Packed(site.builder.dense(zero), put(zero.shape, last, blocks), bits)


def _embed_layer_norm(site: Site) -> list[Tensor]:
    """The scales of inputs 2 to 6 start at input 8, and their zero points at 13."""

    def real(number: int, rows: Tensor) -> Tensor:
        bytes_at(site, number)
        return dequantized(site.builder, rows, scalar(site, number + 6), scalar(site, number + 11))

    return embed_layer_norm(replace(site, inputs=site.inputs[:8]), real)


def _matmul_bnb4(site: Site) -> Tensor:
    """Its codes are not evenly spaced, so its weights become floats at import."""
    if not site.attribute("transB", 1):
        raise NotImplementedError("its weights are not transposed, as in training")
    depth, columns, block, kind = map(site.attribute, ("K", "N", "block_size", "quant_type"))
    require(kind in _CODES, f"its quant_type is {kind}")
    pairs, peaks = site.value(1, "B").reshape(-1), site.value(2, "absmax").reshape(-1)
    size = depth * columns
    why = f"its weights and scales are too few for {columns} rows of {depth}, in blocks of {block}"
    require(min(depth, columns, block) > 0 and size <= min(2 * pairs.size, block * peaks.size), why)
    codes = np.stack([pairs >> 4, pairs & 15], 1).reshape(-1)[:size]
    weight = np.array(_CODES[kind], np.float32)[codes] * peaks[np.arange(size) // block]
    rows = site.builder.constant(weight.reshape(columns, depth))
    return standard(site, "MatMul", site[0], rows.transpose((1, 0)))


TRANSLATORS: dict[str, Translator] = {
    "GatherBlockQuantized": _gather_block_quantized,
    "MatMulBnb4": _matmul_bnb4,
    "QEmbedLayerNormalization": _embed_layer_norm,
}

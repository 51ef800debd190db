"""Quantize a float file with ONNX Runtime's own tools, as its documentation advises."""

import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import onnx

from benchmarks.published_models.engines import Feed

_BLOCK_SIZE = 32


def to_static_int8(original: Path, path: Path, feeds: Iterable[Feed], weight_bits: int) -> None:
    """QDQ, with signed weights of 8 or 7 bits for each channel, and unsigned activations."""
    _silence()
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    remaining = iter(feeds)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        prepared, quantized = Path(folder, "prepared.onnx"), Path(folder, "quantized.onnx")
        quant_pre_process(original, prepared, skip_symbolic_shape=True)
        quantize_static(
            prepared,
            quantized,
            SimpleNamespace(get_next=lambda: next(remaining, None)),
            per_channel=True,
            reduce_range=weight_bits == 7,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
        )
        quantized.replace(path)


def to_4_bits(original: Path, path: Path, accuracy_level: int) -> None:
    """Each MatMul of weights becomes MatMulNBits. Embeddings stay float, as in the hub's files."""
    _silence()
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        onnx.load(original),
        block_size=_BLOCK_SIZE,
        is_symmetric=True,
        accuracy_level=accuracy_level or None,
    )
    quantizer.process()
    quantizer.model.topological_sort()
    onnx.save(quantizer.model.model, path, format="protobuf")


def _silence() -> None:
    """Before ONNX Runtime is imported, which starts its telemetry and makes every logger talk."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logging.basicConfig(level=logging.WARNING)

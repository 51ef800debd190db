"""Built-in networks as ONNX Runtime's quantizers write them, for the shipped integer records."""

import logging
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from tenset.frontend import zoo

SOURCES = (
    ("resnet_18", (1, 3, 192, 192), "static"),
    ("wide_resnet_50", (1, 3, 144, 144), "static 7"),
    ("mobilenet_v3", (1, 3, 192, 192), "static"),
    ("mobilenet_v3", (1, 3, 288, 288), "static 7"),
    ("inception_v3", (1, 3, 267, 267), "static"),
    ("bert_tiny", (1, 72), "static"),
    ("bert_tiny", (1, 181), "dynamic"),
    ("bert_tiny", (1, 11), "dynamic 7"),
    ("bert_tiny", (1, 1), "dynamic"),
    ("bert_tiny", (1, 1), "blocks 4"),
    ("bert_tiny", (2, 23), "blocks 4"),
    ("bert_tiny", (1, 150), "blocks 4 zeros"),
    ("bert_tiny", (1, 1), "blocks 0 zeros"),
    ("bert_tiny", (1, 60), "blocks 0"),
)


def quantized(name: str, shape: tuple[int, ...], mode: str) -> onnx.ModelProto:
    """A mode is static or dynamic, with 7 for short weights; or blocks, with the accuracy level."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logging.basicConfig(level=logging.ERROR)
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model, (kind, *words) = zoo.build(name, input_shape=shape), mode.split()
    if kind == "blocks":
        options = {"is_symmetric": "zeros" not in words, "accuracy_level": int(words[0])}
        (quantizer := MatMulNBitsQuantizer(model, block_size=32, **options)).process()
        return quantizer.model.model
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        options = {"per_channel": True, "reduce_range": "7" in words}
        onnx.save(model, path)
        if any(node.op_type == "BatchNormalization" for node in model.graph.node):
            quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
        if kind == "dynamic":
            quantization.quantize_dynamic(path, path, **options)
        else:
            feeds = iter([dict(map(_random_input, model.graph.input))])
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(path, path, reader, activation_type=unsigned, **options)
        return onnx.load(path)


def _random_input(value: onnx.ValueInfoProto) -> tuple[str, np.ndarray]:
    tensor = value.type.tensor_type
    numbers = np.random.default_rng(0).uniform(-1, 2, [size.dim_value for size in tensor.shape.dim])
    return value.name, numbers.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))

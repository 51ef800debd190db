"""Small ONNX models in any element type."""

import re

import numpy as np
import onnx


def typed_model(dtype, inputs, body, **constants):
    """T is the type. Each value whose name ends in "_" is an output."""
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {26 if "BitCast" in body else 22}]> '
        f"g ({inputs.replace('T[', f'{name}[')}) => () {{ {body} }}"
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), key) for key, value in constants.items()
    )
    outputs = dict.fromkeys(re.findall(r"\b\w+_\b", body))
    model.graph.output.extend(onnx.ValueInfoProto(name=each) for each in outputs)
    return model


def typed_cnn(dtype):
    """It takes uint8 pixels, and is in `dtype` from there on."""
    random = np.random.default_rng(0)

    def weights(*shape):
        return (random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5).astype(dtype)

    return typed_model(
        dtype,
        "uint8[1, 12, 12, 3] pixels",
        """p = Transpose<perm = [0, 3, 1, 2]>(pixels) q = CastLike(p, full) x = Div(q, full)
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, bias) b = Relu(a) c = Conv<pads = [1, 1, 1, 1]>(b, w2)
        d = BatchNormalization(c, bias, bias, bias, variance)
        e = ConvTranspose<strides = [2, 2]>(d, w3)
        f = AveragePool<kernel_shape = [12, 12], strides = [12, 12]>(e)
        g = Flatten(f) y_ = Gemm<transB = 1>(g, w4)""",
        full=np.array(255, dtype),
        w1=weights(16, 3, 3, 3),
        bias=weights(16),
        variance=abs(weights(16)),
        w2=weights(16, 16, 3, 3),
        w3=weights(16, 8, 2, 2),
        w4=weights(20, 32),
    )

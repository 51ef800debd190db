"""Write timm's trained ResNet-50 and MobileNetV2 as ONNX, with the nodes that PyTorch exports.

timm itself is not used, since the torchvision that it needs fails beside a CPU-only PyTorch.
"""

from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

from benchmarks.quantized_models.photographs import SIDE

_EPSILON = 1e-5
_RESNET_STAGES = [(3, 1), (4, 2), (6, 2), (3, 2)]  # blocks, and the stride of the first
_MOBILENET_STAGES = [(2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)]


class _Graph:
    def __init__(self, repository: str) -> None:
        self._weights = load_file(hf_hub_download(repository, "model.safetensors"))
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        name = f"{operator}_{len(self._nodes)}"
        names = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(inputs)]
        self._constants += [
            numpy_helper.from_array(x, known_as)
            for x, known_as in zip(inputs, names, strict=True)
            if not isinstance(x, str)
        ]
        self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def convolve(self, x: str, layer: str, normalization: str, stride: int = 1) -> str:
        """With the batch normalization folded in."""
        weight = self._weights[f"{layer}.weight"]
        gain, shift, mean, variance = (
            self._weights[f"{normalization}.{part}"]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + _EPSILON)
        channels, inputs_per_group, side, _ = weight.shape
        return self.add(
            "Conv",
            x,
            weight * scale[:, None, None, None],
            shift - mean * scale,
            kernel_shape=[side] * 2,
            strides=[stride] * 2,
            pads=[side // 2] * 4,
            group=channels if inputs_per_group == 1 else 1,
        )

    def relu6(self, x: str) -> str:
        return self.add("Clip", x, np.array(0, np.float32), np.array(6, np.float32))

    def classify_and_save(self, x: str, layer: str, path: Path) -> None:
        weight, bias = (self._weights[f"{layer}.{part}"] for part in ("weight", "bias"))
        self.add(
            "Gemm", self.add("Flatten", self.add("GlobalAveragePool", x)), weight, bias, transB=1
        )
        self._nodes[-1].output[0] = "logits"
        image, logits = (
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name, shape in (("image", [1, 3, SIDE, SIDE]), ("logits", [1, len(bias)]))
        )
        graph = helper.make_graph(self._nodes, path.stem, [image], [logits], self._constants)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
        onnx.save(model, path, format="protobuf")


def write_resnet50(path: Path) -> None:
    graph = _Graph("timm/resnet50.a1_in1k")
    x = graph.add("Relu", graph.convolve("image", "conv1", "bn1", 2))
    x = graph.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, (blocks, first_stride) in enumerate(_RESNET_STAGES, 1):
        for block in range(blocks):
            at, stride = f"layer{stage}.{block}", 1 if block else first_stride
            y = graph.add("Relu", graph.convolve(x, f"{at}.conv1", f"{at}.bn1"))
            y = graph.add("Relu", graph.convolve(y, f"{at}.conv2", f"{at}.bn2", stride))
            y = graph.convolve(y, f"{at}.conv3", f"{at}.bn3")
            if block == 0:
                x = graph.convolve(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            x = graph.add("Relu", graph.add("Add", y, x))
    graph.classify_and_save(x, "fc", path)


def write_mobilenetv2(path: Path) -> None:
    graph = _Graph("timm/mobilenetv2_100.ra_in1k")
    x = graph.relu6(graph.convolve("image", "conv_stem", "bn1", 2))
    x = graph.relu6(graph.convolve(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
    x = graph.convolve(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for stage, (blocks, first_stride) in enumerate(_MOBILENET_STAGES, 1):
        for block in range(blocks):
            at, stride = f"blocks.{stage}.{block}", 1 if block else first_stride
            y = graph.relu6(graph.convolve(x, f"{at}.conv_pw", f"{at}.bn1"))
            y = graph.relu6(graph.convolve(y, f"{at}.conv_dw", f"{at}.bn2", stride))
            y = graph.convolve(y, f"{at}.conv_pwl", f"{at}.bn3")
            x = graph.add("Add", y, x) if block else y
    graph.classify_and_save(graph.relu6(graph.convolve(x, "conv_head", "bn2")), "classifier", path)

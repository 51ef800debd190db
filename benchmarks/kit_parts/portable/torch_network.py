"""The graph of ../peer_graphs.py in PyTorch, in its usual forms for inference."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .report import one_line, say

_WARM_UP_RUNS = 3  # TorchScript optimizes by what its first runs saw


def _sliding(name: str, x: Tensor, *arguments: object, **a: list) -> Tensor:
    rank = len(a["strides"])
    function = getattr(functional, f"{name}{rank}d")
    groups = {"groups": a["group"]} if "group" in a else {}
    return function(x, *arguments, stride=a["strides"], padding=a["pads"][:rank], **groups)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.index_select(axis, indices).squeeze(axis) if axis else functional.embedding(indices, x)


# By ONNX's names, with only the attributes that the built-in networks use. Their activations
# follow a layer that nothing else reads, so they work in place, as torchvision's do.
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Conv": partial(_sliding, "conv"),
    "ConvTranspose": partial(_sliding, "conv_transpose"),
    "MaxPool": lambda x, **a: _sliding("max_pool", x, a["kernel_shape"], **a),
    "AveragePool": lambda x, **a: _sliding("avg_pool", x, a["kernel_shape"], **a),
    "GlobalAveragePool": lambda x: getattr(functional, f"adaptive_avg_pool{x.dim() - 2}d")(x, 1),
    "BatchNormalization": lambda x, scale, bias, *moments: functional.batch_norm(
        x, *moments, scale, bias
    ),
    "LayerNormalization": lambda x, scale, bias, axis, epsilon: functional.layer_norm(
        x, scale.shape, scale, bias, epsilon
    ),
    "Gemm": lambda x, weight, bias=None, transB=1: functional.linear(x, weight, bias),
    "Linear": functional.linear,
    "MatMul": torch.matmul,
    "Attention": lambda q, k, v, scale: functional.scaled_dot_product_attention(
        q, k.transpose(-1, -2), v, scale=scale
    ),
    "Add": torch.add,
    "Mul": torch.mul,
    "Relu": torch.relu_,
    "Clip": lambda x, numbers: functional.hardtanh(x, *numbers, inplace=True),
    "HardSwish": partial(functional.hardswish, inplace=True),
    "HardSigmoid": lambda x, alpha: functional.hardsigmoid(x, inplace=True),
    "Gelu": functional.gelu,
    "Tanh": torch.tanh,
    "Gather": _gather,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Flatten": lambda x, axis: x.flatten(axis),
    "Reshape": lambda x, numbers: x.reshape(numbers[0]),
    "Transpose": lambda x, perm: x.permute(perm),
}


class _Module(torch.nn.Module):
    def __init__(
        self,
        graph: dict,
        weights: Mapping[str, np.ndarray],
        inputs: Sequence[str],
        is_channels_last: bool,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self._graph, self._inputs = graph, inputs
        self._laid_out = _channels_last if is_channels_last else lambda x: x
        self._weights = {
            name: self._laid_out(torch.from_numpy(x).to(device)) for name, x in weights.items()
        }
        for operator, operands, *_ in graph["nodes"]:
            if operator == "Linear":  # as nn.Linear keeps it
                self._weights[operands[1]] = self._weights[operands[1]].T.contiguous()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = self._weights | dict(zip(self._inputs, map(self._laid_out, inputs), strict=True))
        for operator, operands, attributes, output, last_read in self._graph["nodes"]:
            values[output] = _OPERATORS[operator](*(values[x] for x in operands), **attributes)
            for name in last_read:
                del values[name]
        return tuple(values[name] for name in self._graph["outputs"])


def _channels_last(x: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.contiguous(memory_format=formats.get(x.dim(), torch.contiguous_format))


def torch_forms(
    graph: dict, weights: Mapping[str, np.ndarray], feed: Mapping[str, np.ndarray]
) -> dict[str, Callable[[], Sequence[Tensor]]]:
    torch.set_grad_enabled(False)
    inputs = tuple(map(torch.from_numpy, feed.values()))
    eager = torch.inference_mode()(
        _Module(graph, weights, list(feed), is_channels_last=True).forward
    )
    forms = {"eager": partial(eager, *inputs)}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that TorchScript is deprecated
            module = _Module(graph, weights, list(feed), is_channels_last=False).eval()
            traced = torch.jit.trace(module, inputs, check_trace=False)
            frozen = torch.jit.optimize_for_inference(torch.jit.freeze(traced))
            for _ in range(_WARM_UP_RUNS):
                frozen(*inputs)
        forms["frozen"] = partial(frozen, *inputs)
    except Exception as error:
        say(f"PyTorch cannot freeze the network, so it runs eagerly ({one_line(error)})")
    return forms


def graphed_forms(
    graph: dict, weights: Mapping[str, np.ndarray], feed: Mapping[str, Tensor]
) -> dict[str, Callable[[], Sequence[Tensor]]]:
    """On the GPU that has the inputs, with cuDNN's fastest algorithms, in true float32. A run
    copies the inputs to those of a CUDA graph, replays it and waits, as a library's does."""
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True

    def graphed(is_channels_last: bool) -> Callable[[], Sequence[Tensor]]:
        module = _Module(graph, weights, list(feed), is_channels_last, "cuda")
        own, recorded = [each.clone() for each in feed.values()], torch.cuda.CUDAGraph()
        for _ in range(_WARM_UP_RUNS):
            module(*own)
        torch.cuda.synchronize()
        with torch.cuda.graph(recorded):
            outputs = module(*own)

        def run(kept: _Module = module) -> Sequence[Tensor]:  # the graph reads its weights
            for to, source in zip(own, feed.values(), strict=True):
                to.copy_(source)
            recorded.replay()
            torch.cuda.synchronize()
            return outputs

        return run

    return {"CUDA graph": graphed(False), "CUDA graph, channels last": graphed(True)}

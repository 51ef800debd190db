"""The reference for the operators that ONNX Runtime has only for GPUs, in standard operators."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from tenset.frontend.microsoft_operators import DOMAIN

# run(operator, *inputs, **attributes) is the first result of a node in the reference. A name with
# a dot has its domain. With `outputs=N` it is a list of that many.
Run = Callable[..., Any]
Runner = Callable[[NodeProto, Any], list[Any]]
Inputs = list[Any]  # arrays, and None for those that are absent
_MOST_INPUTS = 10


def _bias_split_gelu(run: Run, inputs: Inputs) -> list[np.ndarray]:
    values, gates = np.split(inputs[0] + inputs[1], 2, -1)
    return [values * run(f"{DOMAIN}.Gelu", gates)]


def _bias_softmax(run: Run, inputs: Inputs, axis: int = 1, **_: Any) -> list[np.ndarray]:
    x = (inputs[0] + inputs[1]).astype(float)
    axes = tuple(range(axis % x.ndim, x.ndim))
    powers = np.exp(x - x.max(axes, keepdims=True, initial=-np.inf))
    return [powers / powers.sum(axes, keepdims=True)]


def _group_norm(
    run: Run,
    inputs: Inputs,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[np.ndarray]:
    x, gamma, beta, skip, bias = (
        each if channels_last or np.ndim(each) < 4 else np.moveaxis(each, 1, 3)
        for each in inputs[:5]
    )
    if skip is not None:
        x = x + (skip[:, None, None] if skip.ndim == 2 else skip) + (0 if bias is None else bias)
    y = x.astype(float).reshape(*x.shape[:3], groups, x.shape[3] // groups)
    if y.size:
        y = y - y.mean((1, 2, 4), keepdims=True)
        y = y / np.sqrt(np.mean(y * y, (1, 2, 4), keepdims=True) + epsilon)
    y = y.reshape(x.shape) * gamma + beta
    y = y / (1 + np.exp(-y)) if activation else y
    return [each if channels_last else np.moveaxis(each, 3, 1) for each in (y, x)]


def _nhwc_conv(run: Run, inputs: Inputs, **attributes: Any) -> list[np.ndarray]:
    x, weight = (np.moveaxis(each, -1, 1) for each in inputs[:2])
    return [np.moveaxis(run("Conv", x, weight, inputs[2], **attributes), 1, -1)]


def _packed_attention(run: Run, inputs: Inputs, **attributes: Any) -> list[np.ndarray]:
    at = 0 if inputs[0].ndim == 5 else 1
    batch, length, heads, _, width = inputs[at].shape
    parts = [x.reshape(batch, length, heads * width) for x in np.moveaxis(inputs[at], 3, 0)]
    return [run(f"{DOMAIN}.MultiHeadAttention", *inputs[:at], *parts, *inputs[3:], **attributes)]


_REFERENCES: dict[str, Callable[..., list[np.ndarray]]] = {
    "BiasAdd": lambda run, inputs: [inputs[0] + inputs[1] + inputs[2]],
    "BiasSoftmax": _bias_softmax,
    "BiasSplitGelu": _bias_split_gelu,
    "GroupNorm": _group_norm,
    "MultiHeadAttention": _packed_attention,
    "NhwcConv": _nhwc_conv,
    "SkipGroupNorm": _group_norm,
}


def output_infos(node: NodeProto) -> list[ValueInfoProto]:
    """With no types, but for the scores of an attention, whose type ONNX Runtime cannot infer."""
    is_attention = node.domain == DOMAIN and node.op_type.endswith("MultiHeadAttention")
    return [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        if is_attention and at == 3
        else ValueInfoProto(name=name)
        for at, name in enumerate(node.output)
        if name
    ]


def lacks_cpu_kernel(node: NodeProto, feed: Mapping[str, Any]) -> bool:
    if node.domain != DOMAIN or node.op_type not in _REFERENCES:
        return False
    is_packed = any(np.ndim(feed.get(name, 0)) == 5 for name in node.input[:2])
    return node.op_type != "MultiHeadAttention" or (is_packed and not any(node.output[1:]))


def run_by(runner: Runner) -> Run:
    def run(operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
        domain, _, name = operator.rpartition(".")
        made = [f"y{at}" for at in range(outputs)]
        inner = helper.make_node(name, names, made, domain=domain, **attributes)
        arrays = {n: np.ascontiguousarray(x) for n, x in zip(names, inputs, strict=True) if n}
        results = runner(inner, arrays)
        return results if outputs > 1 else results[0]

    return run


def stand_in_results(node: NodeProto, feed: Mapping[str, Any], runner: Runner) -> list[np.ndarray]:
    """The outputs that have a name. `runner` gives those of any other node."""
    inputs: Inputs = [feed.get(name) for name in node.input]
    inputs += [None] * (_MOST_INPUTS - len(inputs))
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    with np.errstate(all="ignore"):
        results = _REFERENCES[node.op_type](run_by(runner), inputs, **attributes)
    named = (x for name, x in zip(node.output, results, strict=False) if name)
    return [np.ascontiguousarray(x, inputs[0].dtype) for x in named]

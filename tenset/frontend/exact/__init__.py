"""The reference for quantized operators, in plain arithmetic that shares nothing with the importer.

ONNX Runtime cannot be that: its 8-bit products saturate on a CPU without VNNI. `arithmetic` has the
sums and the rounding, and the other modules the operators that are made of them.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, inliner

from tenset.frontend.exact import elements, products, recurrent, weights
from tenset.frontend.exact.arithmetic import Call, Shift
from tenset.frontend.microsoft_operators import DOMAIN
from tenset.frontend.microsoft_reference import Run
from tenset.frontend.nodes import domain_of, nodes_in

_OPERATORS: dict[str, Callable[..., Any]] = {
    **elements.OPERATORS,
    **products.OPERATORS,
    **recurrent.OPERATORS,
    **weights.OPERATORS,
}
_MOST_INPUTS = 12


def is_quantized(node: NodeProto) -> bool:
    return node.op_type in _OPERATORS and domain_of(node) in ("", DOMAIN)


def shows_rounding(node: NodeProto) -> bool:
    """Whether its first output is integers that it has rounded."""
    if not is_quantized(node):
        return False
    if node.op_type == "QGemm":
        return any(node.input[7:8])
    return node.op_type.startswith("QLinear") or node.op_type.endswith("QuantizeLinear")


def hides_rounding(node: NodeProto) -> bool:
    """Whether it rounds to integers that are none of its outputs, as it may in its graphs."""
    _, *inner = nodes_in(node)
    if inner:
        return any(map(rounds, inner))
    if not is_quantized(node):
        return False
    if node.op_type == "MatMulNBits":
        levels = (each.i for each in node.attribute if each.name == "accuracy_level")
        return weights.INTEGER_LEVEL in levels
    return node.op_type in ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


def rounds(node: NodeProto) -> bool:
    return shows_rounding(node) or hides_rounding(node)


def without_quantized_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """If any function has a quantized node, all are written out."""
    nodes = (x for function in model.functions for node in function.node for x in nodes_in(node))
    return inliner.inline_local_functions(model) if any(map(is_quantized, nodes)) else model


def exact_results(
    node: NodeProto, feed: Mapping[str, Any], run: Run, shift: Shift
) -> list[np.ndarray] | None:
    """The outputs that have a name. None for a node that is beyond this, such as one that rounds to
    float8, or is invalid: ONNX Runtime then runs it, or says what is wrong."""
    inputs = [feed.get(name) for name in node.input]
    if node.op_type != "QLinearConcat":
        inputs += [None] * (_MOST_INPUTS - len(inputs))
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    with np.errstate(all="ignore"), suppress(NotImplementedError, ValueError, IndexError):
        results = _OPERATORS[node.op_type](Call(inputs, attributes, run, shift))
        results = results if isinstance(results, tuple) else (results,)
        named = zip(node.output, results, strict=False)
        return [np.asarray(result, order="C") for name, result in named if name]
    return None

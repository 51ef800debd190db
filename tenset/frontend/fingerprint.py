"""A digest of a quantized model's constants, by which a library tells the file that it came from.

Outputs cannot always tell: a wrong scale may move them less than roundings that flip.
"""

import hashlib
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import GraphProto, NodeProto

from tenset.frontend.exact import rounds, without_quantized_functions
from tenset.frontend.nodes import initializers_of
from tenset.frontend.stored_tensors import array_of
from tenset.system.memory import forget_file_pages

_DIGITS = 16


def constants_digest(model: onnx.ModelProto) -> str:
    """Of each constant that a node reads, and as what. Names and the order of nodes do not count.
    Empty for a model that rounds nothing."""
    graph = without_quantized_functions(model).graph
    if not any(map(rounds, graph.node)):
        return ""
    return hashlib.sha256("".join(sorted(_readings(graph, {}))).encode()).hexdigest()[:_DIGITS]


def _readings(graph: GraphProto, outer: Mapping[str, str]) -> Iterator[str]:
    digests = {name: _digest(array_of(x)) for name, x in initializers_of(graph).items()}
    digests |= {x.output[0]: _stated(x) for x in graph.node if x.op_type == "Constant"}
    digests = {**outer, **digests}
    for node in graph.node:
        if constants := [(at, digests[x]) for at, x in enumerate(node.input) if x in digests]:
            yield f"{node.op_type} {constants}"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _readings(attribute.g, digests)


def _stated(constant: NodeProto) -> str:
    (attribute,) = constant.attribute
    if attribute.HasField("t"):
        return _digest(array_of(attribute.t))
    return hashlib.sha256(attribute.SerializeToString()).hexdigest()


def _digest(array: np.ndarray) -> str:
    plain = array.astype(str) if array.dtype.hasobject else array
    digest = hashlib.sha256(np.ravel(plain).view(np.uint8).data).hexdigest()
    forget_file_pages(array)
    return digest

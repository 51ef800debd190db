"""ONNX's functions: a model's own, and those by which the standard defines some operators."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, helper

from tenset.frontend.nodes import domain_of
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.site import Site
from tenset.program.size import is_open

MAX_DEPTH = 50  # of functions and branches inside each other
Attributes = Mapping[str, AttributeProto]


class Functions:
    """A model's own."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.by_key = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._counts: dict[tuple[str, str, str], int] = {}

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        return self.by_key.get((node.domain, node.op_type, node.overload))

    def count_of(self, nodes: Iterable[NodeProto], depth: int = 0) -> int:
        """With functions written out, as far as they may be."""
        count = 0
        for node in nodes if depth <= MAX_DEPTH else ():
            key = node.domain, node.op_type, node.overload
            if key in self.by_key and key not in self._counts:
                self._counts[key] = 1  # for one that calls itself
                self._counts[key] = self.count_of(self.by_key[key].node, depth + 1)
            count += self._counts.get(key, 1)
            count += sum(self.count_of(each.g.node, depth + 1) for each in node.attribute)
        return count


def nodes_of(function: FunctionProto, caller: NodeProto, given: Collection[str]) -> list[NodeProto]:
    """Named for their caller, and without the inputs that it has not given."""
    absent = set(function.input) - set(given)
    return [
        NodeProto(
            name=caller.name,
            op_type=inner.op_type,
            domain=inner.domain,
            overload=inner.overload,
            attribute=inner.attribute,
            output=inner.output,
            input=["" if name in absent else name for name in inner.input],
        )
        for inner in function.node
    ]


def bound(node: NodeProto, attributes: Attributes) -> NodeProto:
    """The node, with its function's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    result = NodeProto()
    result.CopyFrom(node)
    del result.attribute[:]
    for attribute in node.attribute:
        reference = attribute.ref_attr_name
        if given := attributes.get(reference) if reference else attribute:
            result.attribute.append(given)
            result.attribute[-1].name = attribute.name
    return result


def has_definition(node: NodeProto, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset, domain_of(node)):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, opset, domain_of(node))
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition_of(site: Site) -> tuple[FunctionProto, Attributes]:
    """The function by which ONNX defines the operator, and its attributes' defaults."""
    schema: Any = onnx.defs.get_schema(site.node.op_type, site.opset, domain_of(site.node))
    if schema.has_function:
        body = schema.get_function_with_opset_version(
            _version(schema.function_opset_versions, site.opset)
        )
    else:
        types = [
            helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(np.dtype(value.declared)),
                [None if is_open(size) else size for size in value.shape],
            )
            if isinstance(value, Tensor)
            else onnx.TypeProto()
            for value in site.inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            _version(schema.context_dependent_function_opset_versions, site.opset),
            site.node.SerializeToString(),
            [proto.SerializeToString() for proto in types],
        )
    if not body:
        raise ValueError("ONNX does not define it for these inputs")
    defaults = {
        name: attribute.default_value
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    return FunctionProto.FromString(body), defaults


def _version(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))

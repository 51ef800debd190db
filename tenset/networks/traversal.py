"""Visit a model's nodes in order: fold the constant ones, inline functions, translate the rest."""

import warnings
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, helper, numpy_helper

from tenset.errors import TensetError
from tenset.networks.builder import Builder, UnsupportedTypeError
from tenset.networks.ports import type_error
from tenset.networks.tensor import Tensor
from tenset.networks.translate import FOLD_THEMSELVES, TRANSLATORS
from tenset.networks.translate.site import Site, Value

OLDEST_OPSET = 7
_MAX_DEPTH = 50
_REASONS = {
    **dict.fromkeys(("Loop", "Scan", "SequenceMap"), "control flow"),
    **dict.fromkeys(
        ("NonZero", "Unique", "Compress", "NonMaxSuppression"), "its shape depends on the data"
    ),
    **dict.fromkeys(
        (
            "RandomNormal",
            "RandomNormalLike",
            "RandomUniform",
            "RandomUniformLike",
            "Multinomial",
            "Bernoulli",
        ),
        "random",
    ),
}


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, Value | None]  # None follows from a node that was refused
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # a function's
    depth: int = 0


def translate_model(
    model: onnx.ModelProto, source: str, builder: Builder, inputs: Mapping[str, Tensor]
) -> list[Value | None]:
    opsets = _opsets(model)
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise TensetError(
            f"{source}: uses opset {opsets['']}; export it with an opset from "
            f"{OLDEST_OPSET} to {newest}"
        )
    traversal = _Traversal(model, source, builder)
    results = traversal.graph(model.graph, _Scope(dict(inputs), opsets))
    if traversal.refused:
        listed = ", ".join(
            f"{name} ({reason})" if reason else name
            for name, reason in sorted(traversal.refused.items())
        )
        raise TensetError(
            f"{source}: cannot import {listed}; check the input shapes, or export "
            "the model without these operators"
        )
    return results


def _opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _names_read(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield from (output.name for output in attribute.g.output)
            for inner in attribute.g.node:
                yield from _names_read(inner)


class _Traversal:
    def __init__(self, model: onnx.ModelProto, source: str, builder: Builder) -> None:
        self.source, self.builder = source, builder
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.refused: dict[str, str] = {}  # each operator's first reason

    def graph(self, graph: onnx.GraphProto, scope: _Scope) -> list[Value | None]:
        for tensor in graph.initializer:
            try:
                if tensor.data_location == tensor.EXTERNAL:
                    raise ValueError("its external data is not loaded")
                scope.values[tensor.name] = self.builder.constant(numpy_helper.to_array(tensor))
            except (ValueError, TypeError, KeyError) as error:
                raise TensetError(
                    f"{self.source}: weight {tensor.name!r} cannot be read "
                    f"({error}); export the model again"
                ) from error
        return self._nodes(graph.node, [output.name for output in graph.output], scope)

    def _nodes(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: _Scope
    ) -> list[Value | None]:
        readers: dict[str, list[NodeProto]] = defaultdict(list)
        needed = _needed(nodes, outputs, readers)
        for name in filter(None, outputs):
            readers[name].append(NodeProto())
        used = {name for node in needed for name in node.input if name} | set(readers)
        for node in needed:
            results = self._node(node, scope, readers[node.output[0]])
            for number, name in enumerate(node.output):
                result = results[number] if number < len(results) else None
                if results and result is None and name in used and not self.refused:
                    self.refused[node.op_type] = f"its output {number + 1} is not supported"
                if isinstance(result, Tensor) and result.linear and len(readers[name]) > 1:
                    result = replace(result, linear=None)
                scope.values[name] = result
        return [self._look_up(name, scope) for name in outputs]

    def _look_up(self, name: str, scope: _Scope) -> Value | None:
        if name and name not in scope.values:
            raise TensetError(f"{self.source}: nothing computes {name!r}; export the model again")
        return scope.values[name] if name else None

    def _node(
        self, node: NodeProto, scope: _Scope, readers: list[NodeProto]
    ) -> Sequence[Value | None]:
        """The node's results, or none if it or one of its producers is refused."""
        node, domain = _bound(node, scope.attributes), _domain(node.domain)
        inputs = [self._look_up(name, scope) for name in node.input]
        opset = scope.opsets.get(domain, 1)
        name = f"{domain}.{node.op_type}" if domain else node.op_type
        function = self.functions.get((node.domain, node.op_type, node.overload))
        if any(given and value is None for given, value in zip(node.input, inputs, strict=True)):
            if not (function or name in TRANSLATORS or name == "If" or _is_function(node, opset)):
                self.refused.setdefault(name, _REASONS.get(name, ""))
            return []
        site = Site(self.builder, node, opset, inputs, readers)
        where = f"at {node.name or node.output[0]!r}"
        try:
            if function:
                return self._call(function, node, inputs, scope, {})
            if name == "If":
                branch = "then_branch" if site.value(0, "condition").item() else "else_branch"
                inner = replace(scope, values=ChainMap({}, scope.values))
                return self.graph(site.attribute(branch), inner)
            if name not in FOLD_THEMSELVES and (folded := self._fold(site, scope)):
                return folded
            if translator := TRANSLATORS.get(name):
                result = translator(site)
                return [result] if isinstance(result, Tensor) else result
            if name not in _REASONS and _is_function(node, opset):
                return self._expand(site, scope)
            self.refused.setdefault(name, _REASONS.get(name, ""))
        except UnsupportedTypeError as error:
            raise type_error(f"{self.source}: {name} {where} uses", str(error)) from error
        except (ValueError, LookupError, TypeError, ArithmeticError) as error:
            self.refused.setdefault(name, f"{where}: {' '.join(str(error).split())}")
        return []

    def _call(
        self,
        function: onnx.FunctionProto,
        node: NodeProto,
        inputs: list[Value | None],
        scope: _Scope,
        defaults: Mapping[str, AttributeProto],
    ) -> list[Value | None]:
        if scope.depth > _MAX_DEPTH:
            raise ValueError(f"functions call each other more than {_MAX_DEPTH} deep")
        values: dict[str, Value | None] = {
            name: replace(value, linear=None) if isinstance(value, Tensor) else value
            for name, value in zip(function.input, inputs, strict=False)
            if value is not None
        }
        absent = set(function.input) - set(values)
        nodes = [
            NodeProto(
                name=node.name,
                op_type=inner.op_type,
                domain=inner.domain,
                overload=inner.overload,
                attribute=inner.attribute,
                output=inner.output,
                input=["" if name in absent else name for name in inner.input],
            )
            for inner in function.node
        ]
        given = {a.name: a for a in (*function.attribute_proto, *node.attribute)}
        outputs = [
            name if used else "" for name, used in zip(function.output, node.output, strict=False)
        ]
        inner_scope = _Scope(
            values, {**scope.opsets, **_opsets(function)}, {**defaults, **given}, scope.depth + 1
        )
        return self._nodes(nodes, outputs, inner_scope)

    def _expand(self, site: Site, scope: _Scope) -> list[Value | None]:
        """Inline the function by which ONNX defines the operator."""
        schema: Any = onnx.defs.get_schema(site.node.op_type, site.opset, _domain(site.node.domain))
        if schema.has_function:
            body = schema.get_function_with_opset_version(
                _version(schema.function_opset_versions, site.opset)
            )
        else:
            types = [
                helper.make_tensor_type_proto(
                    helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), value.shape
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
        return self._call(
            onnx.FunctionProto.FromString(body), site.node, site.inputs, scope, defaults
        )

    def _fold(self, site: Site, scope: _Scope) -> list[Value] | None:
        node = site.node
        if _REASONS.get(node.op_type) == "random" or not onnx.defs.has(
            node.op_type, _domain(node.domain)
        ):
            return None
        arrays = {}
        for name in _names_read(node):
            if name in scope.values:
                value = scope.values[name]
                if not isinstance(value, Tensor) or not value.is_constant:
                    return None
                arrays[name] = value.value
        from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

        graph = helper.make_graph(
            [node],
            "fold",
            [onnx.ValueInfoProto(name=name) for name in arrays],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                results = iter(ReferenceEvaluator(graph, dict(scope.opsets)).run(None, arrays))
        except Exception:  # it lacks some old operators; our own translation runs or says why not
            return None
        values = [next(results) if name else () for name in node.output]
        return [
            tuple(map(self.builder.constant, value))
            if isinstance(value, list)
            else self.builder.constant(value)
            for value in values
        ]


def _needed(
    nodes: Sequence[NodeProto], outputs: Sequence[str], readers: dict[str, list[NodeProto]]
) -> list[NodeProto]:
    """The nodes behind `outputs`, producers first even if the file is not. Fills `readers`."""
    producers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    sources: dict[int, list[int]] = {}
    stack = [producers[name] for name in outputs if name in producers]
    while stack:
        if (number := stack.pop()) not in sources:
            names = list(_names_read(nodes[number]))
            if nodes[number].op_type not in ("Shape", "Size"):  # these read no elements
                for name in names:
                    readers[name].append(nodes[number])
            sources[number] = [producers[name] for name in names if name in producers]
            stack.extend(sources[number])
    order: dict[int, None] = {}
    entered = set()
    stack = sorted(sources, reverse=True)
    while stack:
        if stack[-1] in entered:
            order[stack.pop()] = None
        else:
            entered.add(stack[-1])
            stack.extend([number for number in sources[stack[-1]] if number not in entered])
    return [nodes[number] for number in order]


def _bound(node: NodeProto, attributes: Mapping[str, AttributeProto]) -> NodeProto:
    """The node, with its function's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        reference = attribute.ref_attr_name
        if given := attributes.get(reference) if reference else attribute:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
    return bound


def _is_function(node: NodeProto, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset, _domain(node.domain)):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, opset, _domain(node.domain))
    return bool(schema.has_function or schema.has_context_dependent_function)


def _version(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))

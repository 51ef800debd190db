"""Visit a model's nodes in order: fold the constant ones, inline functions, translate the rest.

Where a translator asks what only a run can tell, as `If` does, the visit *forks*: the node is
translated once for each answer, and the results are joined. If they differ in rank, so is all the
rest of its graph. A side that cannot run leaves only a guard behind.
"""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, helper

from tenset.errors import TensetError
from tenset.frontend.builder import Builder, Scope
from tenset.frontend.control import Side, Unmergeable, branch
from tenset.frontend.facts import Fork, Learnt, decide
from tenset.frontend.node_by_node import NodeRunner, NoReference
from tenset.frontend.nodes import (
    domain_of,
    initializers_of,
    label_of,
    names_read,
    needed_nodes,
    opsets_of,
    typed_like,
)
from tenset.frontend.ports import type_error
from tenset.frontend.stored_tensors import array_of
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate import KEEP_VIEWS, TRANSLATORS
from tenset.frontend.translate.site import Site, Value
from tenset.program.dtype import FLOAT32, HALVES, UnsupportedTypeError
from tenset.program.size import equal, is_open
from tenset.system.memory import forget_file_pages

OLDEST_OPSET = 7
_MAX_DEPTH = 50  # of functions and branches inside each other
_MAX_NODES = 1_000_000  # with functions written out, which a few lines can double fifty times
_MAX_FORKS = 4096  # in all, as each can double the work
_MAX_LESSONS = 256  # that one node teaches
_INVALID = (ValueError, LookupError)  # what a translator raises for a node that nothing could run
_REFUSALS = (*_INVALID, NotImplementedError, TypeError, ArithmeticError)
_OPERATORS_BY_REASON = {
    "control flow": "Loop Scan SequenceMap",
    "its shape depends on the data": "NonZero Unique Compress NonMaxSuppression",
    "random": "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Multinomial Bernoulli",
}
_REASONS = {name: why for why, names in _OPERATORS_BY_REASON.items() for name in names.split()}


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, Value | None]  # None follows from a node that was refused
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # a function's
    depth: int = 0
    is_side: bool = False  # of a fork, which a run may never take

    def inner(self, **changes: Any) -> "_Scope":
        return replace(self, values=ChainMap({}, self.values), **changes)


class _Fails(Exception):
    """A run that takes this side of a fork must end. The argument says where and why."""


@dataclass(frozen=True)
class _Uses:
    """Of one graph's values."""

    readers: dict[str, list[NodeProto]]
    names: set[str]


def translate_model(
    model: onnx.ModelProto,
    source: str,
    builder: Builder,
    inputs: Mapping[str, Tensor],
    inner: Iterable[str] = (),
) -> Mapping[str, Value | None]:
    """The main graph's outputs by name, and those of its `inner` values that every run has."""
    opsets = opsets_of(model)
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise TensetError(
            f"{source}: uses opset {opsets['']}; export it with an opset from "
            f"{OLDEST_OPSET} to {newest}"
        )
    traversal = _Traversal(model, source, builder)
    if traversal.count_of(model.graph.node) > _MAX_NODES:
        raise TensetError(
            f"{source}: has over {_MAX_NODES:,} nodes once its functions are written out; "
            "export it in parts"
        )
    try:
        outputs = traversal.graph(model.graph, scope := _Scope(dict(inputs), opsets))
    except Unmergeable:
        raise TensetError(
            f"{source}: the rank or type of an output depends on the inputs; fix those with "
            "--input-shape or --input-value"
        ) from None
    if traversal.refused:
        listed = ", ".join(
            f"{name} ({reason})" if reason else name
            for name, reason in sorted(traversal.refused.items())
        )
        raise TensetError(
            f"{source}: cannot import {listed}; check the input shapes, or export "
            "the model without these operators"
        )
    names = (value.name for value in model.graph.output)
    return {name: scope.values.get(name) for name in inner} | dict(zip(names, outputs, strict=True))


class _Traversal:
    def __init__(self, model: onnx.ModelProto, source: str, builder: Builder) -> None:
        self.source, self.builder = source, builder
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.refused: dict[str, str] = {}  # each operator's first reason
        self._forks = 0
        self._counts: dict[tuple[str, str, str], int] = {}

    def count_of(self, nodes: Iterable[NodeProto], depth: int = 0) -> int:
        """With functions written out, as far as `_call` would."""
        count = 0
        for node in nodes if depth <= _MAX_DEPTH else ():
            key = node.domain, node.op_type, node.overload
            if key in self.functions and key not in self._counts:
                self._counts[key] = 1  # for one that calls itself
                self._counts[key] = self.count_of(self.functions[key].node, depth + 1)
            count += self._counts.get(key, 1)
            count += sum(self.count_of(each.g.node, depth + 1) for each in node.attribute)
        return count

    def graph(self, graph: onnx.GraphProto, scope: _Scope) -> list[Value | None]:
        for name, tensor in initializers_of(graph).items():
            try:
                scope.values[name] = self.builder.constant(array_of(tensor))
            except (ValueError, TypeError, LookupError) as error:
                raise TensetError(
                    f"{self.source}: weight {name!r} cannot be read "
                    f"({error}); export the model again"
                ) from error
        return self._nodes(graph.node, [output.name for output in graph.output], scope)

    def _nodes(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: _Scope
    ) -> list[Value | None]:
        if scope.depth > _MAX_DEPTH:
            raise TensetError(
                f"{self.source}: its functions and branches are nested over {_MAX_DEPTH} deep; "
                "export it with its functions inlined"
            )
        needed, readers = needed_nodes(nodes, outputs)
        for name in filter(None, outputs):
            readers[name].append(NodeProto())
        used = {name for node in needed for name in node.input if name} | set(readers)
        return self._run(needed, outputs, scope, _Uses(readers, used))

    def _run(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: _Scope, uses: _Uses
    ) -> list[Value | None]:
        for at, node in enumerate(nodes):
            try:
                self._visit(node, scope, uses)
                continue
            except Fork as fork:
                condition = fork.condition
            names = [name for name in node.output if name in uses.names]
            try:
                results = self._forked(condition, [node], names, scope, uses)
            except Unmergeable:
                return self._forked(condition, nodes[at:], outputs, scope, uses)
            scope.values.update(zip(names, results, strict=True))
        return [self._look_up(name, scope) for name in outputs]

    def _visit(self, node: NodeProto, scope: _Scope, uses: _Uses) -> None:
        if not scope.depth:
            self.builder.origin = label_of(node)
        facts = self.builder.scope.facts
        before = facts.is_retried, facts.where
        facts.where = label_of(node)
        try:
            for lessons in range(_MAX_LESSONS + 1):
                facts.is_retried = lessons < _MAX_LESSONS
                with suppress(Learnt):
                    results = self._node(node, scope, uses.readers[node.output[0]])
                    break
        finally:
            facts.is_retried, facts.where = before
        for number, name in enumerate(node.output):
            result = results[number] if number < len(results) else None
            if results and result is None and name in uses.names and not self.refused:
                self.refused[node.op_type] = f"its output {number + 1} is not supported"
            if isinstance(result, Tensor) and result.linear and len(uses.readers[name]) > 1:
                result = replace(result, linear=None)
            scope.values[name] = result

    def _forked(
        self,
        condition: int,
        nodes: Sequence[NodeProto],
        outputs: Sequence[str],
        scope: _Scope,
        uses: _Uses,
    ) -> list[Value | None]:
        builder, self._forks = self.builder, self._forks + 1
        if self._forks > _MAX_FORKS:
            raise TensetError(
                f"{self.source}: has over {_MAX_FORKS:,} paths that depend on its inputs; fix "
                "some with --input-shape or --input-value"
            )
        first_symbol, sides = len(builder.symbols), []
        for holds in (condition, 1 - condition):
            (block := builder.new_scope()).facts.assume(holds)
            try:
                with builder.inside(block):
                    sides.append(
                        (block, self._run(nodes, outputs, scope.inner(is_side=True), uses))
                    )
            except _Fails as failure:
                builder.scope.facts.guard(1 - holds, str(failure))
                return self._run(nodes, outputs, scope, uses)
        if self.refused:
            return [None] * len(outputs)
        return _joined(builder, condition, sides, first_symbol)

    def _look_up(self, name: str, scope: _Scope) -> Value | None:
        if name and name not in scope.values:
            raise TensetError(f"{self.source}: nothing computes {name!r}; export the model again")
        value = scope.values[name] if name else None
        if isinstance(value, tuple):
            return tuple(map(self.builder.current, value))
        return value and self.builder.current(value)

    def _node(
        self, node: NodeProto, scope: _Scope, readers: list[NodeProto]
    ) -> Sequence[Value | None]:
        """The node's results, or none if it or one of its producers is refused."""
        node, domain = _bound(node, scope.attributes), domain_of(node)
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
                (condition,) = self.builder.read(site[0].reshape(()))
                side = "else_branch" if decide(equal(condition, 0)) else "then_branch"
                return self.graph(site.attribute(side), scope.inner(depth=scope.depth + 1))
            if (results := self._standard(name, site, scope)) is not None:
                return results
            self.refused.setdefault(name, _REASONS.get(name, ""))
        except UnsupportedTypeError as error:
            raise type_error(f"{self.source}: {name} {where} uses", str(error)) from error
        except _REFUSALS as error:
            why = " ".join(str(error).split())
            if scope.is_side and isinstance(error, _INVALID):
                raise _Fails(f"{label_of(node)}: {why}") from error
            self.refused.setdefault(name, f"{where}: {why}")
        return []

    def _standard(self, name: str, site: Site, scope: _Scope) -> Sequence[Value | None] | None:
        """Constants take the same translator as inputs, so that an operator has one meaning."""
        read = [self._look_up(x, scope) for x in names_read(site.node) if x in scope.values]
        if name in KEEP_VIEWS or None in read or not all(x.is_constant for x in _tensors(read)):
            return self._translated(name, site, scope)
        refused = dict(self.refused)
        try:
            results = self._translated(name, site, scope)
        except (TensetError, *_REFUSALS):
            if folded := self._fold(site, scope):
                return folded
            raise
        if results and None not in results and len(results) >= len(site.node.output):
            if not all(x.is_constant for x in _tensors(results)):  # it is random, or a native's
                return self._fold(site, scope) or results
            return [self._constant(_array(value)) for value in results]
        if folded := self._fold(site, scope):
            self.refused = refused  # of the nodes in its definition
        return folded or results

    def _translated(self, name: str, site: Site, scope: _Scope) -> Sequence[Value | None] | None:
        if not (translator := TRANSLATORS.get(name)):
            is_defined = name not in _REASONS and _is_function(site.node, site.opset)
            return self._expand(site, scope) if is_defined else None
        result = translator(site)
        results = [result] if isinstance(result, Tensor) else result
        if any(tensor.declared in HALVES for tensor in _tensors(site.inputs)):
            results = [*map(partial(_declared, site), results, typed_like(site.node, site.opset))]
        return [self._tidied(x) if isinstance(x, Tensor) else x for x in results]

    def _tidied(self, x: Tensor) -> Tensor:
        """The fixed part of an open shape is a constant."""
        if x.sizes and (known := self.builder.known(x)) is not None and not is_open(*known):
            return self.builder.sizes(known, x.shape, x.dtype)
        return self.builder.simple(x)

    def _call(
        self,
        function: onnx.FunctionProto,
        node: NodeProto,
        inputs: list[Value | None],
        scope: _Scope,
        defaults: Mapping[str, AttributeProto],
    ) -> list[Value | None]:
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
        opsets = {**scope.opsets, **opsets_of(function)}
        inner_scope = _Scope(values, opsets, {**defaults, **given}, scope.depth + 1, scope.is_side)
        return self._nodes(nodes, outputs, inner_scope)

    def _expand(self, site: Site, scope: _Scope) -> list[Value | None]:
        """Inline the function by which ONNX defines the operator."""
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
        return self._call(
            onnx.FunctionProto.FromString(body), site.node, site.inputs, scope, defaults
        )

    def _fold(self, site: Site, scope: _Scope) -> list[Value] | None:
        """For a node on constants that no translator takes."""
        node = site.node
        is_random = _REASONS.get(node.op_type) == "random" or node.op_type == "Dropout"
        if is_random or not onnx.defs.has(node.op_type, domain_of(node)):
            return None
        arrays = {
            name: _array(self._look_up(name, scope))
            for name in names_read(node)
            if name in scope.values
        }
        try:
            results = iter(NodeRunner(scope.opsets, [*self.functions.values()])(node, arrays))
        except NoReference:
            return None
        forget_file_pages(*(x for x in arrays.values() if isinstance(x, np.ndarray)))
        return [self._constant(next(results) if name else []) for name in node.output]

    def _constant(self, array: np.ndarray | list[np.ndarray]) -> Value:
        if isinstance(array, list):
            return tuple(map(self.builder.constant, array))
        return self.builder.constant(array)


def _joined(
    builder: Builder,
    condition: int,
    sides: Sequence[tuple[Scope, list[Value | None]]],
    first_symbol: int,
) -> list[Value | None]:
    """Sequences of one length join element by element."""
    lengths = [[len(x) if isinstance(x, tuple) else x and -1 for x in own] for _, own in sides]
    if lengths[0] != lengths[1]:
        raise Unmergeable(condition)
    flat = [Side(block, _tensors(values)) for block, values in sides]
    tensors = iter(branch(builder, condition, flat, first_symbol))
    return [
        tuple(next(tensors) for _ in value) if isinstance(value, tuple) else value and next(tensors)
        for value in sides[0][1]
    ]


def _tensors(values: Iterable[Value | None]) -> list[Tensor]:
    return [
        x for value in values if value for x in (value if isinstance(value, tuple) else [value])
    ]


def _declared(site: Site, result: Value, like: list[int]) -> Value:
    """A result in float32 is a half for ONNX, if the inputs that it is typed like are."""
    types = sorted({x.declared for x in _tensors(site.inputs[at] for at in like)})
    if len(types) > 1:
        raise ValueError(f"it mixes {' and '.join(types)}")
    if isinstance(result, Tensor) and result.stored == FLOAT32 and HALVES.intersection(types):
        return replace(result, declared=types[0])
    return result


def _array(value: Value | None) -> np.ndarray | list[np.ndarray]:
    """In ONNX's type, so a constant that is computed from halves is a half again."""
    with np.errstate(over="ignore"):
        arrays = [
            np.asarray(x.value, x.declared if x.declared in HALVES else None, order="C")
            for x in _tensors([value])
        ]
    return arrays[0] if isinstance(value, Tensor) else arrays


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
    if not onnx.defs.has(node.op_type, opset, domain_of(node)):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, opset, domain_of(node))
    return bool(schema.has_function or schema.has_context_dependent_function)


def _version(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))

"""Run an ONNX model's nodes one at a time: the careful reference, and constants of other kinds.

Each node goes to ONNX Runtime, unoptimized, or to `onnx.reference` if that refuses it. Where ONNX
Runtime's answer is known to depart from the standard's, it is put right. Quantized nodes are
computed in `exact`.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from tenset.frontend.exact import exact_results, is_quantized, without_quantized_functions
from tenset.frontend.exact.arithmetic import Shift, no_shift
from tenset.frontend.exact.loops import repeated
from tenset.frontend.microsoft_operators import is_microsoft
from tenset.frontend.microsoft_reference import (
    lacks_cpu_kernel,
    output_infos,
    run_by,
    stand_in_results,
)
from tenset.frontend.nodes import (
    domain_of,
    initializers_of,
    names_read,
    needed_nodes,
    nodes_in,
    opsets_of,
    typed_like,
)
from tenset.frontend.onnx_runtime import open_session
from tenset.frontend.stored_tensors import array_of
from tenset.program.dtype import HALVES

_IR_VERSION = 10
_SMALL_BYTES, _MOST_SESSIONS = 1024, 64
# In float32 their sums drift, by several percent over millions of equal terms. LogSoftmax's does
# too, but in float64 ONNX Runtime gives it nothing under -46.
_SUMS = frozenset(
    """DFT STFT Einsum Gemm GlobalAveragePool GroupNormalization InstanceNormalization MatMul Mean
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSum ReduceSumSquare
    Softmax""".split()
)
# They keep a NaN only in certain places. The numbers are what wins in each.
_EXTREMES = {"ReduceMax": 1, "ReduceMin": -1, "MaxPool": 1, "GlobalMaxPool": 1}

# On integers it saturates or loses low bits in these, and rounds the last in ways of its own.
_BY_ONNX = ("ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Resize")
_READ_TYPES = {"BitCast": 0, "CastLike": 1, "EyeLike": 0}  # the input whose own type counts

Values = Mapping[str, Any]  # arrays, or lists of them for sequences


class NoReference(Exception):
    """Neither implementation runs the node. The argument is ONNX Runtime's reason."""


@dataclass
class NodeRunner:
    opsets: Mapping[str, int]
    functions: Sequence[onnx.FunctionProto] = ()
    left_to_onnx: set[str] = field(default_factory=set)  # operators that `onnx.reference` has run
    shift: Shift = no_shift  # of the quantized nodes' roundings
    _sessions: dict[bytes, Any] = field(default_factory=dict)

    def __call__(self, node: NodeProto, values: Values) -> list[Any]:
        """The node's outputs that have a name."""
        feed = {name: values[name] for name in names_read(node) if name in values}
        if lacks_cpu_kernel(node, feed):
            return stand_in_results(node, feed, self)
        if is_quantized(node) and (exact := exact_results(node, feed, run_by(self), self.shift)):
            return exact
        first = feed.get(node.input[0]) if node.input else None
        dtype = np.dtype(object if domain_of(node) else getattr(first, "dtype", object))
        is_float = dtype.kind == "f"
        with np.errstate(all="ignore"):
            # On integers, the second would round each power down before it adds them.
            if (dtype == np.float32 and node.op_type in _SUMS) or node.op_type == "ReduceLogSumExp":
                return self._in_float64(node, feed)
            if dtype == np.float32 and node.op_type == "Sigmoid":  # or its tail is off by 1e-7
                return self._in_float64(node, feed)
            if dtype.kind == "u" and node.op_type in ("ReduceL2", "ReduceMean"):  # or they overflow
                return self._in_float64(node, feed)
            if is_float and node.op_type in _EXTREMES:
                return self._with_every_nan(node, feed)
        return self._run(node, feed, dtype.kind in "iu" and node.op_type in _BY_ONNX)

    def _in_float64(self, node: NodeProto, feed: Values) -> list[Any]:
        dtype = feed[node.input[0]].dtype
        wide = {name: x.astype(float) if x.dtype == np.float32 else x for name, x in feed.items()}
        wide[node.input[0]] = feed[node.input[0]].astype(float, copy=False)
        if node.op_type == "GroupNormalization" and self.opsets[""] >= 21:
            kept = [each for each in node.attribute if each.name != "stash_type"]
            node = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
            node.attribute.extend([*kept, helper.make_attribute("stash_type", 11)])
        with suppress(NoReference):
            return [np.asarray(each).astype(dtype) for each in self._run(node, wide)]
        return self._run(node, feed)

    def _with_every_nan(self, node: NodeProto, feed: Values) -> list[Any]:
        name, sign = node.input[0], np.float32(_EXTREMES[node.op_type])
        result, *rest = self._run(node, feed)
        # The same operator finds each window's kind: all of the losing infinity, numbers, or a NaN.
        kinds = np.where(np.isnan(feed[name]), 2, feed[name] * sign > -np.inf).astype(np.float32)
        kind = self._run(node, {**feed, name: np.asarray(kinds * sign)})[0] * sign
        return [
            np.select([kind == 2, kind == 1], [np.float32("nan"), result], -sign * np.inf),
            *rest,
        ]

    def _run(self, node: NodeProto, feed: Values, prefers_onnx: bool = False) -> list[Any]:
        is_constant = node.op_type == "Constant" and not domain_of(node)
        if is_constant and [each.name for each in node.attribute] == ["value"]:
            return [array_of(node.attribute[0].t)]
        node, feed = _anonymous(node, feed)
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_value_info(name, _type_of(value)) for name, value in feed.items()],
            output_infos(node),
        )
        causes = []
        for opsets in (self.opsets, self._oldest_opsets(node)):
            imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
            model = helper.make_model(
                graph, opset_imports=imports, ir_version=_IR_VERSION, functions=self.functions
            )
            if prefers_onnx:
                with suppress(Exception):  # NumPy widens some sums
                    return [self._by_onnx(model, feed)[0].astype(feed[node.input[0]].dtype)]
            try:
                return list(self._session(model).run(None, dict(feed)))
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                causes.append(error)
        with suppress(Exception):
            return self._by_onnx(model, feed)
        raise NoReference(" ".join(str(causes[0]).split()))

    def _session(self, model: onnx.ModelProto) -> Any:
        """Opening one takes far longer than running a node of shape arithmetic."""
        if model.ByteSize() > _SMALL_BYTES:
            return open_session(model, 1, is_optimized=False)
        if (key := model.SerializeToString()) not in self._sessions:
            if len(self._sessions) >= _MOST_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
            self._sessions[key] = open_session(model, 1, is_optimized=False)
        return self._sessions[key]

    def _by_onnx(self, model: onnx.ModelProto, feed: Values) -> list[Any]:
        outputs = _by_onnx(model, feed)
        self.left_to_onnx.add(model.graph.node[0].op_type)
        return outputs

    def _oldest_opsets(self, node: NodeProto) -> Mapping[str, int]:
        """In which the node means the same, for an ONNX Runtime that is older than the file."""
        domain, version = domain_of(node), self.opsets.get(domain_of(node), 1)
        has_graphs = any(each.type == each.GRAPH for each in node.attribute)
        if has_graphs or not onnx.defs.has(node.op_type, version, domain):
            return self.opsets
        since = onnx.defs.get_schema(node.op_type, version, domain).since_version
        return {**self.opsets, domain: max(since, min(version, 7))}


def _anonymous(node: NodeProto, feed: Values) -> tuple[NodeProto, Values]:
    """Nodes that differ only in names become one. A subgraph names what it reads."""
    if any(each.HasField("g") for each in node.attribute) or node.op_type.startswith("Random"):
        return node, feed
    names = {name: f"v{at}" for at, name in enumerate((*node.input, *node.output)) if name}
    twin = NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        overload=node.overload or None,
        attribute=node.attribute,
        input=[names.get(name, "") for name in node.input],
        output=[names.get(name, "") for name in node.output],
    )
    return twin, {names[name]: value for name, value in feed.items()}


def _type_of(value: Any) -> onnx.TypeProto:
    if value is None:
        return helper.make_optional_type_proto(_type_of(np.zeros(0, np.float32)))
    if isinstance(value, list):
        like = value[0].dtype if value else np.dtype(np.float32)
        element = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(like), None)
        return helper.make_sequence_type_proto(element)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _by_onnx(model: onnx.ModelProto, feed: Values) -> list[Any]:
    """It gives many an old operator the newest one's meaning, so the node is converted first."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    with suppress(RuntimeError):  # no converter knows the operator
        converted = onnx.version_converter.convert_version(model, onnx.defs.onnx_opset_version())
        converted.functions.extend(model.functions[len(converted.functions) :])
        model = converted
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        outputs = ReferenceEvaluator(model).run(None, dict(feed))
    return [each if isinstance(each, list) else np.asarray(each) for each in outputs]


class NodeByNode:
    """A half is held in float32 between nodes, and rounded only by a cast and as an output."""

    def __init__(self, model: onnx.ModelProto) -> None:
        model = without_quantized_functions(model)
        self._graph, self.runner = model.graph, NodeRunner(opsets_of(model), model.functions)
        self._halves: dict[str, np.dtype] = {}  # of the values that ONNX gives such a type

    def declared(self, name: str, value: Any) -> Any:
        """A value of `steps` in the type that ONNX gives it."""
        return _converted(value, self._halves[name]) if name in self._halves else value

    def _held(self, name: str, value: Any) -> Any:
        sample = value[0] if isinstance(value, list) and value else value
        if isinstance(sample, np.ndarray) and sample.dtype.name in HALVES:
            self._halves[name] = sample.dtype
        return _converted(value, np.dtype(np.float32)) if name in self._halves else value

    def results(self, node: NodeProto, values: Values) -> dict[str, Any]:
        """Subgraphs and functions name their own types, so they get halves, and round them."""
        if node.op_type in ("Loop", "Scan") and any(map(is_quantized, nodes_in(node))):
            inputs = [values.get(name) for name in node.input]
            if made := repeated(node, inputs, partial(self._turn, node, values)):
                return {name: x for name, x in zip(node.output, made, strict=False) if name}
        halves = [name for name in names_read(node) if name in self._halves and name in values]
        like: list[list[int]] = [[] for _ in node.output]
        if node.op_type in _READ_TYPES:
            halves = [name for name in halves if name == node.input[_READ_TYPES[node.op_type]]]
        elif halves and is_microsoft(node):
            halves, like = [], typed_like(node, 1)
        elif halves and not (domain_of(node) or any(each.HasField("g") for each in node.attribute)):
            halves, like = [], typed_like(node, self.runner.opsets[""])
        feed = {**values, **{name: self.declared(name, values[name]) for name in halves}}
        for name, sources in zip(node.output, like, strict=True):
            if name and sources and node.input[sources[0]] in self._halves:
                self._halves[name] = self._halves[node.input[sources[0]]]
        results = zip(filter(None, node.output), self.runner(node, feed), strict=True)
        return {name: self._held(name, result) for name, result in results}

    def _turn(self, node: NodeProto, outer: Values, inputs: Sequence[Any]) -> list[Any]:
        body = helper.get_node_attr_value(node, "body")
        values = {**outer, **{x.name: each for x, each in zip(body.input, inputs, strict=True)}}
        for _ in self._steps(body, values):
            pass
        return [values[value.name] for value in body.output]

    def steps(
        self, inputs: Values, outputs: Sequence[str] = ()
    ) -> Iterator[tuple[NodeProto, dict[str, Any]]]:
        """Each node that an output needs, with the values so far that are still of use. The run
        goes on from any value that the caller puts there."""
        values = dict(inputs)
        for value in self._graph.input:
            if value.name in inputs:  # a bfloat16 comes as its bits
                dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
                given = inputs[value.name]
                values[value.name] = self._held(
                    value.name, given.view(dtype) if dtype.name in HALVES else given
                )
        yield from self._steps(self._graph, values, outputs)

    def _steps(
        self, graph: onnx.GraphProto, values: dict[str, Any], outputs: Sequence[str] = ()
    ) -> Iterator[tuple[NodeProto, dict[str, Any]]]:
        """The nodes of the branch that an If takes stand in its place."""
        outputs = outputs or [value.name for value in graph.output]
        nodes, stored = needed_nodes(graph.node, outputs)[0], initializers_of(graph)
        last_use = {name: node for node in nodes for name in (*node.output, *names_read(node))}
        values |= {name: array_of(stored[name]) for name in outputs if name in stored}
        yield NodeProto(), values  # an output may need no node
        for node in nodes:
            names = {*names_read(node)}
            values |= {
                name: self._held(name, array_of(stored[name])) for name in names & stored.keys()
            }
            if node.op_type == "If" and not domain_of(node):
                side = "then_branch" if values[node.input[0]].all() else "else_branch"
                branch, inner = helper.get_node_attr_value(node, side), dict(values)
                yield from self._steps(branch, inner)
                for name, result in zip(node.output, branch.output, strict=True):
                    values[name] = self._held(name, self.declared(result.name, inner[result.name]))
                yield NodeProto(), values
            else:
                values |= self.results(node, values)
                yield node, values
            for name in names.union(node.output).difference(outputs):
                if last_use[name] is node:
                    values.pop(name, None)

    def __call__(self, inputs: Values, outputs: Sequence[str] = ()) -> list[np.ndarray]:
        outputs = outputs or [value.name for value in self._graph.output]
        *_, (_, values) = self.steps(inputs, outputs)
        return [self.declared(name, values[name]) for name in outputs]


def _converted(value: Any, dtype: np.dtype) -> Any:
    with np.errstate(over="ignore"):
        return [x.astype(dtype) for x in value] if isinstance(value, list) else value.astype(dtype)

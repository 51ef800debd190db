"""The float model as a quantizer wants it: in a recent opset, with a name for each node, and with
constants and batch norms folded into the weights."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter

from tenset.errors import TensetError
from tenset.frontend.nodes import domain_of, initializers_of, opsets_of
from tenset.frontend.onnx_runtime import open_session
from tenset.tuning.quantizing.examples import Feed
from tenset.tuning.quantizing.graphs import Names, all_nodes
from tenset.tuning.quantizing.saved import move_weights

_IR_VERSION = 7  # that of opset 13; from 4 on, a weight need not be an input
# They would rename nodes, or make operators that the file did not have.
_NEEDLESS_PASSES = (
    "MatMulAddFusion GemmTransposeFusion GemmSumFusion MatMul_BatchNormalization_Fusion "
    "LayerNormFusionL1 GeluFusionL1 ReshapeFusion ConstantSharing CommonSubexpressionElimination "
    "TransposeOptimizer"
).split()
_HALVES = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


@dataclass(frozen=True)
class FloatModel:
    outline: onnx.ModelProto  # its large weights are in a file, as a model may be over 2 GB
    folder: Path
    threads: int
    kept: frozenset[str]  # the nodes that the user wants in float

    def loaded(self) -> onnx.ModelProto:
        """A copy, with its weights."""
        onnx.save(self.outline, path := self.folder / "loaded.onnx")
        return onnx.load(path)

    def watching(self, names: Iterable[str]) -> Callable[[Feed], dict[str, np.ndarray]]:
        """A function from the inputs to these values of the main graph."""
        model, wanted = onnx.ModelProto(), list(dict.fromkeys(names))
        model.CopyFrom(self.outline)
        outputs = {value.name for value in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in wanted if x not in outputs)
        onnx.save(model, path := self.folder / "watched.onnx")
        session = open_session(path, self.threads, is_optimized=False)
        return lambda feed: dict(zip(wanted, session.run(wanted, feed), strict=False))


def prepared(
    model: onnx.ModelProto, source: str, opset: int, kept: Sequence[str], folder: Path, threads: int
) -> FloatModel:
    """Changes `model`. `opset` is the oldest that will do, and `kept` has names or patterns."""
    weights = initializers_of(model.graph)
    inputs = [value for value in model.graph.input if value.name not in weights]
    ports = onnx.GraphProto(input=inputs, output=model.graph.output)
    _set_ports(model.graph, ports)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    move_weights(model, folder / "given.data", "given.data")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    _name_nodes(model.graph)
    given = {node.name: [*filter(None, node.output)] for node in all_nodes(model.graph)}
    if opsets_of(model).get("", opset) < opset:
        model = _converted(model, opset, source)
    has_halves = any(each.data_type in _HALVES for each in model.graph.initializer)
    model = _folded(model, folder / "folded.onnx")
    if has_halves:  # the first pass cast them to float32, and this one folds the casts
        model = _folded(model, folder / "widened.onnx")
    _set_ports(model.graph, ports)
    del model.graph.value_info[:]
    _name_nodes(model.graph)
    return FloatModel(model, folder, threads, _kept_nodes(kept, given, model.graph, source))


def _set_ports(graph: onnx.GraphProto, ports: onnx.GraphProto) -> None:
    del graph.input[:], graph.output[:]
    graph.MergeFrom(ports)


def _name_nodes(graph: onnx.GraphProto) -> None:
    """The quantizers know nodes by their names. One that has none takes its result's."""
    names, seen = Names(graph), {""}
    for node in all_nodes(graph):
        if node.name in seen:
            result = next(filter(None, node.output), "")
            node.name = names.like(result or node.op_type) if result in seen else result
        seen.add(node.name)


def _converted(model: onnx.ModelProto, opset: int, source: str) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(model, opset)
    except Exception as error:  # the converter's errors share no narrower base
        cause = " ".join(str(error).rpartition("failed: ")[2].split())
        raise TensetError(
            f"{source}: quantizing needs opset {opset}, and ONNX cannot convert it to that "
            f"({cause}); export it with a later opset"
        ) from error


def _folded(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    import onnxruntime

    onnx.save(model, given := path.with_name("given.onnx"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for key, value in (
        ("session.optimized_model_external_initializers_file_name", f"{path.stem}.data"),
        ("session.disable_prepacking", "1"),
    ):
        options.add_session_config_entry(key, value)
    onnxruntime.InferenceSession(
        given, options, ["CPUExecutionProvider"], disabled_optimizers=_NEEDLESS_PASSES
    )
    folded = onnx.load(path, load_external_data=False)
    used = {"", *map(domain_of, all_nodes(folded.graph))}  # it lists every domain that it knows
    opsets = [(domain, version) for domain, version in opsets_of(folded).items() if domain in used]
    del folded.opset_import[:]
    folded.opset_import.extend(onnx.helper.make_opsetid(*each) for each in sorted(opsets))
    return folded


def _kept_nodes(
    patterns: Sequence[str], given: Mapping[str, Sequence[str]], graph: onnx.GraphProto, source: str
) -> frozenset[str]:
    """`given` has the results of each of the file's nodes. One that was folded into another, as a
    batch norm is, stands for that one."""
    results = {node.name: node.output for node in all_nodes(graph)}
    known, names = {**results, **given}, set()
    for pattern in patterns:
        exact = [pattern] if pattern in known else [x for x in known if pattern in known[x]]
        if not (found := exact or [name for name in known if fnmatchcase(name, pattern)]):
            raise TensetError(f"{source}: has no node {pattern!r}; {_hint(pattern, graph)}")
        names.update(found)
    values = {value for name in names for value in known[name] if value}
    return frozenset(x for x in results if x in names or values.intersection(results[x]))


def _hint(pattern: str, graph: onnx.GraphProto) -> str:
    nodes = list(all_nodes(graph))
    layers = [node.name for node in nodes if node.op_type in ("Conv", "MatMul", "Gemm")]
    close = [name for name in layers if pattern in name] or difflib.get_close_matches(
        pattern, [node.name for node in nodes]
    )
    listed = ", ".join(map(repr, (close or layers or [node.name for node in nodes])[:3]))
    return f"give --keep-float a name such as {listed}, or a pattern with *"

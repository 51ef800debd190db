"""A compute graph from the JSON of old TVM's tensors: nodes that point to each other by index."""

from dataclasses import replace
from typing import Any

import orjson

from tenset.errors import ProgramError
from tenset.program.dtype import BOOL, FLOAT32, INT32, INT64, DType
from tenset.program.expression import TRUE, Constant, Expression, Load, cast, unchecked
from tenset.program.graph import ComputeGraph, Stage, ansor_order, placeholder, unique_name
from tenset.program.index import Index, Variable
from tenset.program.operations import MATH

_BINARY = {
    f"tir.{name}": name.lower()
    for name in "Add Sub Mul Div Mod FloorDiv FloorMod Min Max And Or LT LE EQ NE".split()
}
_SWAPPED = {"tir.GT": "lt", "tir.GE": "le"}
_CALLS = {f"tir.{name}": name for name in (*MATH, "pow")} | {
    "tir.if_then_else": "if",
    "tir.fabs": "abs",
    "tir.nearbyint": "round",
    "tir.fmod": "mod",
}
_REDUCERS = {"tir.Add": "sum", "tir.Max": "max", "tir.Min": "min", "tir.Mul": "prod"}


def graph_from_tvm_json(text: str) -> ComputeGraph:
    try:
        document = orjson.loads(text)
        return _Converter(document["nodes"]).graph(document["root"])
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ProgramError("its compute graph is damaged") from error


def _loop_name(name: str) -> str:
    """As Ansor names the loop of an axis."""
    for old, new in ((".", "_"), ("@", "_"), ("outer", "o"), ("inner", "i")):
        name = name.replace(old, new)
    return name


def _supported(dtype: str) -> DType:
    if dtype not in (FLOAT32, INT32, INT64, BOOL):  # all that TenSet's networks have
        raise ProgramError(f"its type {dtype} is not supported")
    return DType(dtype)


class _Converter:
    """Nodes are referred to by their positions, which TVM writes as numbers or as strings."""

    def __init__(self, nodes: list[dict[str, Any]]) -> None:
        self.nodes = nodes
        self.stages: dict[int, Stage] = {}
        self.weights: set[str] = set()
        # In the order of TVM's expression, which decides the stages' order. Ours is folded.
        self.producers: dict[str, list[str]] = {}

    def graph(self, root: int) -> ComputeGraph:
        arguments = tuple(self.stage(tensor).name for tensor in self.items(root))
        by_name = {
            stage.name: replace(stage, is_weight=True)
            if stage.name in self.weights and not stage.body
            else stage
            for stage in self.stages.values()
        }
        if by_name[arguments[-1]].body is None:
            raise ProgramError("it computes nothing")
        return ComputeGraph(tuple(by_name[name] for name in self.order(arguments)), arguments)

    def order(self, arguments: tuple[str, ...]) -> list[str]:
        """Ansor's topological sort only orders the outputs. Steps number the stages as a TVM
        schedule does: depth first from those outputs, each stage after its producers."""
        consumed = {name for names in self.producers.values() for name in names}
        done: dict[str, None] = {}

        def visit(name: str) -> None:
            if name not in done:
                for producer in self.producers[name]:
                    visit(producer)
                done[name] = None

        for name in ansor_order(self.producers, arguments):
            if name not in consumed:
                visit(name)
        return list(done)

    def node(self, position: int | str) -> tuple[str, dict[str, str]]:
        node = self.nodes[int(position)]
        return node["type_key"], node.get("attrs", {})

    def items(self, position: int | str) -> list[int]:
        return list(self.nodes[int(position)].get("data", ()))

    def text(self, position: int | str) -> str:
        return str(self.nodes[int(position)].get("repr_str", ""))

    def extent(self, position: int | str, values: dict[int, Expression]) -> int:
        """Adaptive pooling has expressions here, which fold where its output is one pixel."""
        extent = self.expression(position, values, [])
        if not isinstance(extent, Index) or extent.terms or not 0 < extent.constant < 1 << 31:
            raise ProgramError("its shapes are not fixed")
        return extent.constant

    def stage(self, tensor: int | str) -> Stage:
        position = int(self.node(tensor)[1]["op"])
        if position not in self.stages:
            kind, fields = self.node(position)
            producers: list[str] = []
            if kind == "PlaceholderOp":
                shape = [self.extent(size, {}) for size in self.items(fields["shape"])]
                stage = placeholder(fields["name"], shape, _supported(fields["dtype"]))
            elif kind == "ComputeOp" and len(self.items(fields["body"])) == 1:
                stage = self.compute(fields, producers)
            else:
                raise ProgramError("it has an external stage, or one with several outputs")
            stage = replace(stage, name=unique_name(stage.name, self.producers))
            self.stages[position] = stage
            self.producers[stage.name] = list(dict.fromkeys(producers))
        return self.stages[position]

    def compute(self, fields: dict[str, str], producers: list[str]) -> Stage:
        values: dict[int, Expression] = {}
        axes: list[Variable] = []
        spatial = self.items(fields["axis"])
        for axis in spatial + self.items(fields["reduce_axis"]):
            iterator = self.node(axis)[1]
            domain = self.node(iterator["dom"])[1]
            name = _loop_name(self.text(self.node(iterator["var"])[1]["name"]))
            axes.append(
                Variable(
                    unique_name(name, (axis.name for axis in axes)),
                    self.extent(domain["extent"], values),
                )
            )
            values[int(iterator["var"])] = unchecked(
                "add", Index.of(axes[-1]), self.expression(domain["min"], values, [])
            )

        (body,) = self.items(fields["body"])
        kind, reduction = self.node(body)
        reducer = ""
        if kind == "tir.Reduce":
            (body,) = self.items(reduction["source"])
            (result,) = self.items(self.node(reduction["combiner"])[1]["result"])
            reducer = _REDUCERS.get(self.node(result)[0], "")
            if not reducer or self.expression(reduction["condition"], values, []) != TRUE:
                raise ProgramError("its reduction is not a plain sum, product, maximum or minimum")
        element = self.expression(body, values, producers)

        attributes = self.nodes[int(fields["attrs"])]
        for key, value in zip(attributes.get("keys", ()), attributes.get("data", ()), strict=False):
            if key == "layout_free_placeholders":
                self.weights.update(self.stage(tensor).name for tensor in self.items(value))
        return Stage(
            fields["name"],
            tuple(axes[: len(spatial)]),
            element.dtype,
            element,
            tuple(axes[len(spatial) :]),
            reducer,
        )

    def expression(
        self, position: int | str, values: dict[int, Expression], producers: list[str]
    ) -> Expression:
        """`values` has the stage's variables, and every node that is converted so far."""
        position = int(position)
        if position not in values:
            values[position] = self.convert(position, values, producers)
        return values[position]

    def convert(
        self, position: int, values: dict[int, Expression], producers: list[str]
    ) -> Expression:
        kind, fields = self.node(position)

        def operands(*names: str) -> list[Expression]:
            return [self.expression(fields[name], values, producers) for name in names]

        def listed(name: str) -> list[Expression]:
            return [self.expression(item, values, producers) for item in self.items(fields[name])]

        if kind in _BINARY:
            return unchecked(_BINARY[kind], *operands("a", "b"))
        if kind in _SWAPPED:
            return unchecked(_SWAPPED[kind], *reversed(operands("a", "b")))
        match kind:
            case "IntImm":
                value = int(fields["value"])
                return Constant(value, BOOL) if fields["dtype"] == "bool" else Index(value)
            case "FloatImm":
                return Constant(float(fields["value"]), _supported(fields["dtype"]))
            case "tir.Var" | "tir.SizeVar":
                raise ProgramError("its shapes are not fixed")
            case "tir.Not":
                return unchecked("not", *operands("a"))
            case "tir.Select":
                return unchecked("select", *operands("condition", "true_value", "false_value"))
            case "tir.Cast":
                (operand,) = operands("value")
                stays_index = isinstance(operand, Index) and fields["dtype"].startswith("int")
                return operand if stays_index else cast(operand, _supported(fields["dtype"]))
            case "tir.Let":
                values[int(fields["var"])] = operands("value")[0]
                return operands("body")[0]
            case "tir.ProducerLoad":
                indices = tuple(listed("indices"))
                producer = self.stage(fields["producer"])
                if len(indices) != len(producer.axes):
                    raise ValueError("a load does not fit its tensor")
                producers.append(producer.name)
                return Load(producer.name, indices, producer.dtype)
            case "tir.Call":
                kind = self.text(fields["op"])
                if kind == "tir.rsqrt":
                    return unchecked("div", 1.0, unchecked("sqrt", *listed("args")))
                if kind in _CALLS:
                    return unchecked(_CALLS[kind], *listed("args"))
        raise ProgramError(f"its operation {kind} is not supported")

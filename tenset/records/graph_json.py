"""Compute graphs as JSON values. An expression is a list that starts with its kind:

    ["index", constant, [[atom, factor], ...]]    an atom is an axis's name, or [kind, index, n]
    ["constant", dtype, text]                     as text, because JSON has no infinity
    ["load", tensor, index, ...]
    [operation, dtype, operand, ...]

Reading raises ValueError, TypeError or LookupError for what is not such a graph.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from tenset.program.dtype import DType
from tenset.program.expression import Constant, Expression, Load, Operation
from tenset.program.graph import REDUCERS, ComputeGraph, Stage
from tenset.program.index import Atom, Index, Nonlinear, Variable
from tenset.program.operations import CONVERSIONS, OPERATIONS
from tenset.program.routines import is_routine

T = TypeVar("T")
_MAX_DEPTH = 200  # of an expression; all that walks one recurses


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{kind.__name__} expected")
    return value


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("not a compute graph")


def graph_to_json(graph: ComputeGraph) -> dict[str, Any]:
    stages = [
        {
            "name": stage.name,
            "axes": [list(axis) for axis in stage.axes],
            "dtype": stage.dtype,
            "body": stage.body and _expression_to_json(stage.body),
            "reduce_axes": [list(axis) for axis in stage.reduce_axes],
            "reducer": stage.reducer,
            "is_weight": stage.is_weight,
            "recipe": stage.recipe,
        }
        | ({"routine": stage.routine} if stage.routine else {})
        for stage in graph.stages
    ]
    return {"stages": stages, "arguments": graph.arguments, "task_flops": graph.task_flops}


def _expression_to_json(expression: Expression) -> list[Any]:
    match expression:
        case Index(constant, terms):
            return ["index", constant, [[_atom_to_json(atom), factor] for atom, factor in terms]]
        case Constant(value, dtype):
            return ["constant", dtype, repr(float(value) if dtype.is_float else int(value))]
        case Load(tensor, indices):
            return ["load", tensor, *map(_expression_to_json, indices)]
    return [expression.name, expression.dtype, *map(_expression_to_json, expression.operands)]


def _atom_to_json(atom: Atom) -> Any:
    if isinstance(atom, Variable):
        return atom.name
    return [atom.kind, _expression_to_json(atom.operand), atom.constant]


def graph_from_json(value: Any) -> ComputeGraph:
    stages: dict[str, Stage] = {}
    for fields in value["stages"]:
        axes, reduce_axes = (
            tuple(Variable(typed(name, str), typed(extent, int)) for name, extent in fields[part])
            for part in ("axes", "reduce_axes")
        )
        by_name = {axis.name: axis for axis in axes + reduce_axes}
        body = None if fields["body"] is None else _expression(fields["body"], by_name, stages)
        stage = Stage(
            typed(fields["name"], str),
            axes,
            DType(fields["dtype"]),
            body,
            reduce_axes,
            fields["reducer"],
            typed(fields["is_weight"], bool),
            typed(fields["recipe"], str),
            fields.get("routine", ""),
        )
        _require(
            stage.name not in stages
            and not (reduce_axes and stage.dtype.is_half)
            and stage.reducer in (REDUCERS if reduce_axes else ("",))
            and (not stage.routine or is_routine(stage, stages))
            and all(0 < axis.extent < 1 << 31 for axis in axes + reduce_axes)
        )
        stages[stage.name] = stage
    arguments = tuple(stages[name].name for name in value["arguments"])
    _require(stages[arguments[-1]].body)
    return ComputeGraph(tuple(stages.values()), arguments, typed(value["task_flops"], int))


def _expression(
    value: Any, axes: Mapping[str, Variable], stages: Mapping[str, Stage], depth: int = 0
) -> Expression:
    _require(depth < _MAX_DEPTH)
    kind, head, *rest = value
    if kind == "index":
        return _index(value, axes, depth)
    if kind == "constant":
        dtype = DType(head)
        _require(not dtype.is_half)
        _require(dtype.is_float or abs(int(rest[0])) <= max(dtype.range[1], 1 << 63))
        return Constant(float(rest[0]) if dtype.is_float else int(rest[0]), dtype)
    operands = tuple(_expression(operand, axes, stages, depth + 1) for operand in rest)
    if kind == "load":
        _require(len(operands) == len(stages[head].axes))
        return stages[head](*operands)
    _require(len(operands) == (OPERATIONS[kind].operands or max(len(operands), 2)))
    if kind not in CONVERSIONS:
        _require(not any(each.is_half for each in (DType(head), *(x.dtype for x in operands))))
    return Operation(kind, operands, DType(head))


def _index(value: Any, axes: Mapping[str, Variable], depth: int) -> Index:
    _require(depth < _MAX_DEPTH)
    _, constant, terms = value
    return Index(
        typed(constant, int),
        tuple((_atom(atom, axes, depth), typed(factor, int)) for atom, factor in terms),
    )


def _atom(value: Any, axes: Mapping[str, Variable], depth: int) -> Atom:
    if isinstance(value, str):
        return axes[value]
    kind, operand, constant = value
    _require(kind in ("min", "max") or (kind in ("//", "%") and constant > 0))
    return Nonlinear(kind, _index(operand, axes, depth + 4), typed(constant, int))

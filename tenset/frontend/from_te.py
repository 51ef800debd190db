"""A compute graph from `tvm.te` tensors. What a graph cannot express is refused by name."""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

from tvm import te

from tenset.errors import TensetError
from tenset.program.dtype import BOOL, INT32, INT64, DType
from tenset.program.evaluate import tabulate
from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    all_of,
    apply,
    cast,
    loads,
    widened,
)
from tenset.program.graph import ComputeGraph, Stage, placeholder
from tenset.program.index import Index, Variable
from tenset.program.operations import MATH
from tenset.program.replay import identity_of

_INDEX_LIMIT = 1 << 31
_FLOAT_LIMIT = 3.4e38  # TVM starts a maximum at the lowest finite number
_BINARY = "Add Sub Mul Div Mod FloorDiv FloorMod Min Max And Or LT LE EQ NE".split()
_SWAPPED = {"GT": "lt", "GE": "le"}
_LOGICAL = {"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "ne"}  # of truth values
_BITWISE = {f"Bitwise{name}": f"bit_{name.lower()}" for name in ("And", "Or", "Xor")}
_BITWISE |= {"LShift": "shift_left", "RShift": "shift_right"}
_REDUCERS = {"Add": "sum", "Mul": "prod", "Max": "max", "Min": "min", "Or": "max", "And": "min"}
_RENAMED = {name: name for name in (*MATH, "pow")} | {"fabs": "abs", "nearbyint": "round"}
_COMPOSED: dict[str, Callable[..., Expression]] = {
    "fmod": lambda x, y: apply("mod", x, y),
    "likely": lambda x: x,
    "rsqrt": lambda x: apply("div", 1.0, apply("sqrt", x)),
    "log2": lambda x: apply("div", apply("log", x), math.log(2)),
    "log10": lambda x: apply("div", apply("log", x), math.log(10)),
    "trunc": lambda x: apply("select", apply("lt", x, 0.0), apply("ceil", x), apply("floor", x)),
    "isnan": lambda x: apply("not", apply("eq", x, x)),
}


def graph_from_te(
    tensors: Sequence[Any], weights: Sequence[Any] = ()
) -> tuple[ComputeGraph, dict[Any, str]]:
    """`tensors` are the placeholders, then the output. Also gives stages' names by `_key`."""
    _check_arguments(tensors, weights)
    converter = _Converter(weights)
    try:
        arguments = [converter.stage(tensor).name for tensor in tensors]
    except RecursionError:
        raise TensetError("the computation is nested too deeply; tune it in parts") from None
    for stage in converter.stages.values():
        if stage.body is None and stage.name not in arguments:
            raise TensetError(
                f"placeholder {stage.name} is read but not listed; add it as an input"
            )
    names = {key: stage.name for key, stage in converter.stages.items()}
    return ComputeGraph.of(converter.stages.values(), arguments), names


def _check_arguments(tensors: Sequence[Any], weights: Sequence[Any]) -> None:
    advice = "list the placeholders, then the one output"
    for listed in (tensors, weights):
        if not isinstance(listed, list | tuple) or not all(
            isinstance(t, te.Tensor) for t in listed
        ):
            raise TensetError("tensors and weights must be lists of tvm.te tensors")
    if not tensors or isinstance(tensors[-1].op, te.PlaceholderOp):
        raise TensetError(f"the last tensor must be computed; {advice}")
    if len(set(map(_key, tensors))) < len(tensors):
        raise TensetError(f"a tensor is listed twice; {advice}")
    for tensor in tensors[:-1]:
        if not isinstance(tensor.op, te.PlaceholderOp):
            raise TensetError(f"{tensor.name} would be a second output; {advice}")
    for tensor in weights:
        if _key(tensor) not in map(_key, tensors[:-1]):
            raise TensetError(f"weight {tensor.name} is not one of the listed placeholders")


def _key(tensor: Any) -> tuple[Any, int]:
    """Tensors of no axes refuse to be compared."""
    return tensor.op, tensor.value_index


def _free_name(name: str, taken: Container[str]) -> str:
    """Unlike the "#2" of other graphs, this suffix is printed, so users can name what they see."""
    name = name.replace("#", "_")
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


class _Unsupported(Exception):
    """Names what a stage uses."""


def _dtype_of(node: Any) -> DType:
    dtype = str(node.dtype if isinstance(node, te.Tensor) else node.ty)
    if dtype not in list(DType):
        raise _Unsupported(f"type {dtype} (the types are {', '.join(DType)})")
    return DType(dtype)


class _Converter:
    def __init__(self, weights: Sequence[Any]) -> None:
        self.stages: dict[Any, Stage] = {}
        self._weights = set(map(_key, weights))

    def stage(self, tensor: Any) -> Stage:
        if (key := _key(tensor)) not in self.stages:
            for producer in tensor.op.input_tensors:
                self.stage(producer)
            name = _free_name(tensor.name, {stage.name for stage in self.stages.values()})
            try:
                self.stages[key] = self._convert(tensor, name)
            except TypeError as error:
                raise TensetError(f"stage {name}: {error}; convert it with .astype") from None
            except _Unsupported as what:
                raise TensetError(f"stage {name}: {what} is not supported") from None
        return self.stages[key]

    def _convert(self, tensor: Any, name: str) -> Stage:
        body = _Body(self.stages)
        shape = [body.extent(size)[0] for size in tensor.shape]
        if math.prod(shape) >= _INDEX_LIMIT:
            raise _Unsupported("a tensor of 2**31 elements or more")
        if isinstance(tensor.op, te.PlaceholderOp):
            return placeholder(name, shape, _dtype_of(tensor), _key(tensor) in self._weights)
        if not isinstance(tensor.op, te.ComputeOp):
            raise _Unsupported(f"te.{type(tensor.op).__name__.removesuffix('Op').lower()}")
        stage = Stage(name, body.bind(tensor.op.axis), _dtype_of(tensor))
        node = tensor.op.body[tensor.value_index]
        if isinstance(node, te.Reduce):
            stage = body.reduction(stage, node)
        else:
            stage = replace(stage, body=cast(body.value(node), stage.dtype))
        assert stage.body
        self._check_bounds(stage.body)
        return stage

    def _check_bounds(self, expression: Expression) -> None:
        """Refuses reads that are sure to leave their tensor. Kernels have no tests of their own."""
        if isinstance(expression, Operation):
            for operand in expression.operands[: 1 if expression.name == "if" else None]:
                self._check_bounds(operand)
        elif isinstance(expression, Load):
            source = next(each for each in self.stages.values() if each.name == expression.tensor)
            for index, size in zip(expression.indices, source.shape, strict=True):
                if not isinstance(index, Index):
                    self._check_bounds(index)
                elif all(isinstance(atom, Variable) for atom, _ in index.terms) and not (
                    0 <= index.range[0] <= index.range[1] < size
                ):
                    raise _Unsupported(
                        f"reading {expression} outside its shape {list(source.shape)}, "
                        "with no te.if_then_else around it,"
                    )


class _Body:
    """Converts the expressions of one stage."""

    def __init__(self, stages: dict[Any, Stage]) -> None:
        self._stages = stages
        self._values: dict[Any, Expression] = {}  # of the variables, and of every node so far
        self._axes: list[Variable] = []
        self._inside: list[Expression] = []  # where an axis's extent varies

    def extent(self, node: Any) -> tuple[int, Expression]:
        """The largest, and the exact one: an adaptive pool's window varies from pixel to pixel."""
        exact = self.value(node)
        if loads(exact):
            raise _Unsupported("an extent that depends on data")
        largest = int(tabulate(exact, self._axes, {}).max())
        if not 0 < largest < _INDEX_LIMIT:
            raise _Unsupported(f"an extent of {largest}")
        return largest, exact

    def bind(self, iterators: Sequence[Any]) -> tuple[Variable, ...]:
        first = len(self._axes)
        for iterator in iterators:
            largest, exact = self.extent(iterator.dom.extent)
            axis = Variable(_free_name(iterator.var.name, [a.name for a in self._axes]), largest)
            if tabulate(exact, self._axes, {}).min() < largest:
                self._inside.append(apply("lt", Index.of(axis), exact))
            self._values[iterator.var] = apply("add", Index.of(axis), self.value(iterator.dom.min))
            self._axes.append(axis)
        return tuple(self._axes[first:])

    def reduction(self, stage: Stage, node: Any) -> Stage:
        """Each part of a tuple, such as a norm's two sums, is a stage if it folds on its own."""
        part, combiner = node.value_index, node.combiner
        result = combiner.result[part]
        reducer = _REDUCERS.get(type(result).__name__)
        if not reducer or {result.a, result.b} != {combiner.lhs[part], combiner.rhs[part]}:
            raise _Unsupported("a reducer other than sum, product, max and min (such as argmax)")
        if stage.dtype.is_half:
            raise _Unsupported(f"a reduction in {stage.dtype} (convert its terms to float32)")
        stage = replace(stage, reduce_axes=self.bind(node.axis), reducer=reducer)
        identity = identity_of(stage)
        for start in (combiner.identity_element[part], *node.init[part : part + 1]):
            number = getattr(start, "value", math.nan)
            if (number * math.inf if abs(number) > _FLOAT_LIMIT else number) != identity.value:
                raise _Unsupported("a reduction with a starting value of its own")
        element = cast(self.value(node.source[part]), stage.dtype)
        element = apply("if", all_of(*self._inside, self.value(node.condition)), element, identity)
        return replace(stage, body=element, reducer=reducer if stage.reduce_axes else "")

    def value(self, node: Any) -> Expression:
        if node not in self._values:
            self._values[node] = self._convert(node)
        return self._values[node]

    def _operands(self, *nodes: Any) -> list[Expression]:
        """Of one type. An index has none of its own, and stays one among other indices."""
        values = [self.value(node) for node in nodes]
        if len({value.dtype for value in values if not isinstance(value, Index)}) < 2:
            return values
        types = (_dtype_of(node).arithmetic for node in nodes)
        return [*map(cast, values, types)]

    def _convert(self, node: Any) -> Expression:
        kind = type(node).__name__
        if kind in ("Var", "SizeVar"):
            raise _Unsupported(f"the free variable {node.name} (shapes must be numbers)")
        dtype = _dtype_of(node)
        if kind in _BINARY:
            return apply(kind.lower(), *self._operands(node.a, node.b))
        if kind in _SWAPPED:
            return apply(_SWAPPED[kind], *self._operands(node.b, node.a))
        if kind in _LOGICAL and dtype == BOOL:
            return apply(_LOGICAL[kind], *self._operands(node.a, node.b))
        if kind in _BITWISE:
            return apply(_BITWISE[kind], *self._operands(node.a, node.b))
        match kind:
            case "IntImm" if dtype in (INT32, INT64) and abs(node.value) < _INDEX_LIMIT:
                return Index(node.value)
            case "IntImm" | "FloatImm":
                return Constant(node.value, dtype.arithmetic)
            case "Not" | "BitwiseNot":
                return apply("not" if dtype == BOOL else "bit_not", self.value(node.a))
            case "Select":
                return self._choice(node.condition, node.true_value, node.false_value)
            case "Cast":
                value = self.value(node.value)
                is_index = isinstance(value, Index) and dtype in (INT32, INT64)
                return value if is_index else widened(cast(value, dtype))
            case "Let":
                self._values[node.var] = self.value(node.value)
                return self.value(node.body)
            case "Call":
                return self._call(str(getattr(node.op, "name", node.op)), node.args)
        raise _Unsupported(f"the operation {kind}")

    def _choice(self, condition: Any, *sides: Any) -> Expression:
        """A test of indices may guard a read, so only its chosen side is evaluated."""
        test = cast(self.value(condition), BOOL)  # topi writes numbers here too
        return apply("select" if loads(test) else "if", test, *self._operands(*sides))

    def _call(self, full_name: str, arguments: Sequence[Any]) -> Expression:
        name = full_name.rpartition(".")[2]
        if name == "tensor_load":
            source = self._stages[_key(arguments[0])]
            return widened(source(*map(self._position, arguments[1:], source.shape)))
        if name == "if_then_else":
            return apply(
                "if", cast(self.value(arguments[0]), BOOL), *self._operands(*arguments[1:])
            )
        if name in _RENAMED:
            return apply(_RENAMED[name], *self._operands(*arguments))
        if name in _COMPOSED:
            return _COMPOSED[name](*self._operands(*arguments))
        raise _Unsupported(f"the function {full_name}")

    def _position(self, node: Any, size: int) -> Expression:
        """One that cannot be checked now is clipped, so that no data makes a kernel crash."""
        index = self.value(node)
        if isinstance(index, Index):
            return index
        index = index if index.dtype == INT32 else cast(index, INT64)
        return apply("min", apply("max", index, 0), size - 1)

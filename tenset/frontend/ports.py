"""The shapes of a model's inputs: what the file says, narrowed by what the user gives."""

import math
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx

from tenset.errors import TensetError
from tenset.frontend.microsoft_operators import CACHE_AXIS, caches_of
from tenset.frontend.nodes import initializers_of
from tenset.frontend.tensor import MAX_ELEMENTS
from tenset.program.dtype import DType
from tenset.program.size import is_open
from tenset.runtime.ports import Port

Given = int | range  # by a user
Dimension = Given | str  # one that is wholly open is its name, or "?"


def dtype_name(element_type: int) -> str:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        return "an unknown type"
    if element_type == onnx.TensorProto.STRING:
        return "string"
    return onnx.helper.tensor_dtype_to_np_dtype(element_type).name


def input_ports(
    graph: onnx.GraphProto,
    source: str,
    input_shapes: Mapping[str, Sequence[Given]],
    batch_size: Given | None,
    fixed: Collection[str],
    new_symbol: Callable[..., int],
) -> tuple[Port, ...]:
    """Each open dimension is a symbol of its own, from its input's name, a label and any bounds.
    Exporters reuse a name for sizes that differ, and ONNX Runtime lets them."""
    constants = {*initializers_of(graph), *fixed}
    inputs = {value.name: value for value in graph.input if value.name not in constants}
    for value in inputs.values():
        is_tensor = value.type.HasField("tensor_type")
        dtype = dtype_name(value.type.tensor_type.elem_type) if is_tensor else "not a tensor"
        if dtype not in list(DType):
            raise type_error(f"{source}: input {value.name!r} is", dtype)
    declared = {name: _declared(value) for name, value in inputs.items()}
    given = _by_name(input_shapes, list(inputs), source)
    named = _named_sizes(declared, given, source)
    shapes: dict[str, list[Dimension] | None] = {**declared, **{n: [*s] for n, s in given.items()}}
    if batch_size is not None:
        _fix_batch(shapes, named, batch_size, source)
    ports = []
    for name, value in inputs.items():
        if (shape := shapes[name]) is None:
            raise TensetError(
                f"{source}: input {name!r} is of unknown rank; give its shape, as in "
                f"--input-shape {shlex.quote(f'{name}=1,1..512')}"
            )
        sizes, in_file = [], declared[name] or ["?"] * len(shape)
        for axis, (size, own) in enumerate(zip(shape, in_file, strict=True)):
            size = own if isinstance(own, int) else named.get(size, size) if size == own else size
            label = f"{name}[{axis}]" if own == "?" else str(own)
            if isinstance(size, range):
                size = new_symbol(name, label, size[0], min(size[-1], MAX_ELEMENTS))
            sizes.append(new_symbol(name, label) if isinstance(size, str) else size)
        numbers = [size for size in sizes if not is_open(size)]
        if math.prod(numbers) > MAX_ELEMENTS or min(numbers, default=0) < 0:
            raise TensetError(
                f"{source}: input {name!r} would be {sizes}; "
                f"give it a shape of at most {MAX_ELEMENTS:,} elements"
            )
        ports.append(Port(name, tuple(sizes), dtype_name(value.type.tensor_type.elem_type)))
    return tuple(ports)


def fixed_values(
    graph: onnx.GraphProto, source: str, values: Mapping[str, float]
) -> dict[str, np.ndarray]:
    """The arrays that take the place of some inputs of one element."""
    constants, arrays = initializers_of(graph), {}
    inputs = {value.name: value for value in graph.input if value.name not in constants}
    for name, value in values.items():
        if name not in inputs:
            listed = ", ".join(map(repr, inputs))
            raise TensetError(
                f"{source}: has no input {name!r}; give --input-value one of {listed}"
            )
        shape = _declared(inputs[name]) or []
        dtype = dtype_name(inputs[name].type.tensor_type.elem_type)
        if dtype not in list(DType):
            raise type_error(f"{source}: input {name!r} is", dtype)
        if any(isinstance(size, int) and size != 1 for size in shape):
            raise TensetError(
                f"{source}: input {name!r} is {_text(shape)}, and --input-value fixes only one "
                "number; leave it out"
            )
        low, high = DType(dtype).range
        if not DType(dtype).is_float and not (low <= value <= high and value == int(value)):
            raise TensetError(
                f"{source}: input {name!r} is {dtype}, which cannot hold {value}; "
                "change --input-value"
            )
        arrays[name] = np.full([1] * len(shape), value, dtype)
    return arrays


def growing_axes(graph: onnx.GraphProto, inputs: Sequence[Port]) -> dict[str, int]:
    """By input, the open axis along which a graph hands it back longer, as a decoder's cache."""
    ports, axes = {port.name: port for port in inputs}, {}
    for inner in _graphs_in(graph):
        outputs = {value.name for value in inner.output}
        for node in reversed(inner.node):
            if node.op_type == "Identity" and node.output[0] in outputs:
                outputs.add(node.input[0])
            pairs, axis = list(caches_of(node)), CACHE_AXIS
            if node.op_type == "Concat" and len(node.input) == 2:
                pairs = [(node.input[0], node.output[0])]
                axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            for port in (ports.get(past) for past, present in pairs if present in outputs):
                if port and -len(port.shape) <= axis < len(port.shape):
                    can_grow = is_open(port.shape[axis]) and 0 not in port.shape
                    if can_grow and not DType(port.dtype).is_half:
                        axes[port.name] = axis % len(port.shape)
    return axes


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        if node.op_type == "If":
            for attribute in node.attribute:
                yield from _graphs_in(attribute.g)


def labels_of(graph: onnx.GraphProto) -> dict[str, tuple[str, ...]]:
    """What the file calls each dimension of each output; "" where it has no name."""
    return {
        value.name: tuple(size.dim_param for size in value.type.tensor_type.shape.dim)
        for value in graph.output
    }


def type_error(subject: str, dtype: str) -> TensetError:
    return TensetError(
        f"{subject} {dtype}, and only tensors of bool, of floats of 16 to 64 bits and of integers "
        "of 8 to 64 are supported; export the model in those types"
    )


def _declared(value: onnx.ValueInfoProto) -> list[Dimension] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or "?"
        for size in value.type.tensor_type.shape.dim
    ]


def _text(shape: list[Dimension] | None) -> str:
    return "of unknown rank" if shape is None else f"[{', '.join(map(_word, shape))}]"


def _word(size: Dimension) -> str:
    return f"{size[0]}..{size[-1]}" if isinstance(size, range) else str(size)


def _by_name(
    shapes: Mapping[str, Sequence[Given]], names: list[str], source: str
) -> dict[str, Sequence[Given]]:
    listed = ", ".join(map(repr, names))
    if "" in shapes and len(names) != 1:
        raise TensetError(
            f"{source}: has {len(names)} inputs ({listed}); "
            "name one, as in --input-shape NAME=1,128"
        )
    for name in shapes:
        if name and name not in names:
            raise TensetError(
                f"{source}: has no input {name!r}; give --input-shape one of {listed}"
            )
    return {name or names[0]: shape for name, shape in shapes.items()}


def _named_sizes(
    declared: Mapping[str, list[Dimension] | None],
    given: Mapping[str, Sequence[Given]],
    source: str,
) -> dict[Dimension, Given]:
    """Exporters reuse a name for sizes that differ, so an input that is given keeps its own."""
    named: dict[Dimension, Given] = {}
    for name, shape in given.items():
        if (dimensions := declared[name]) is None:
            continue
        pairs = list(zip(dimensions, shape, strict=False))
        if len(dimensions) != len(shape) or any(
            isinstance(d, int) and d not in (s if isinstance(s, range) else [s]) for d, s in pairs
        ):
            raise TensetError(
                f"{source}: input {name!r} is {_text(dimensions)}, which "
                f"{_text(list(shape))} does not fit; change --input-shape, or export the "
                "model with that shape"
            )
        named = {d: size for d, size in pairs if isinstance(d, str) and d != "?"} | named
    return named


def _fix_batch(
    shapes: Mapping[str, list[Dimension] | None],
    named: dict[Dimension, Given],
    batch_size: Given,
    source: str,
) -> None:
    firsts = []
    for shape in filter(None, shapes.values()):
        if shape[0] == "?":
            shape[0] = batch_size
        elif isinstance(shape[0], str):
            shape[0] = named.setdefault(shape[0], batch_size)
        firsts.append(shape[0])
    if firsts and batch_size not in firsts:
        raise TensetError(
            f"{source}: the first dimension is fixed at {_word(firsts[0])}, not "
            f"{_word(batch_size)}; drop --batch-size, or export the model with that size"
        )

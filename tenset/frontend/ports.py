"""Fix the shapes of a model's inputs."""

import math
import shlex
from collections.abc import Mapping

import onnx

from tenset.errors import TensetError
from tenset.frontend.nodes import initializers_of
from tenset.frontend.tensor import MAX_ELEMENTS, Shape
from tenset.program.dtype import DType
from tenset.runtime.ports import Port

Dimension = int | str  # an open dimension is its name, or "?"


def dtype_name(element_type: int) -> str:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        return "an unknown type"
    if element_type == onnx.TensorProto.STRING:
        return "string"
    return onnx.helper.tensor_dtype_to_np_dtype(element_type).name


def input_ports(
    graph: onnx.GraphProto, source: str, input_shapes: Mapping[str, Shape], batch_size: int | None
) -> tuple[Port, ...]:
    constants = initializers_of(graph)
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
    fixed = {
        name: [named.get(size, size) for size in shape]
        for name, shape in shapes.items()
        if shape is not None
    }
    if unfixed := [
        name
        for name in inputs
        if name not in fixed or any(isinstance(size, str) for size in fixed[name])
    ]:
        listed = ", ".join(f"{name!r} is {_text(fixed.get(name))}" for name in unfixed)
        example = ",".join(
            str(size) if isinstance(size, int) else "N" for size in fixed.get(unfixed[0], "??")
        )
        raise TensetError(
            f"{source}: a dimension is left open ({listed}); fix it with "
            f"--input-shape {shlex.quote(f'{unfixed[0]}={example}')}, with a size for each N"
        )
    ports = tuple(
        Port(name, tuple(map(int, fixed[name])), dtype_name(value.type.tensor_type.elem_type))
        for name, value in inputs.items()
    )
    for port in ports:
        if math.prod(port.shape) > MAX_ELEMENTS or min(port.shape, default=0) < 0:
            raise TensetError(
                f"{source}: input {port.name!r} would be {list(port.shape)}; "
                f"give it a shape of at most {MAX_ELEMENTS:,} elements"
            )
    return ports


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
    return "of unknown rank" if shape is None else f"[{', '.join(map(str, shape))}]"


def _by_name(shapes: Mapping[str, Shape], names: list[str], source: str) -> dict[str, Shape]:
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
    declared: Mapping[str, list[Dimension] | None], given: Mapping[str, Shape], source: str
) -> dict[Dimension, int]:
    """Exporters reuse a name for sizes that differ, so an input that is given keeps its own."""
    named: dict[Dimension, int] = {}
    for name, shape in given.items():
        if (dimensions := declared[name]) is None:
            continue
        pairs = list(zip(dimensions, shape, strict=False))
        if len(dimensions) != len(shape) or any(isinstance(d, int) and d != s for d, s in pairs):
            raise TensetError(
                f"{source}: input {name!r} is {_text(dimensions)}, which "
                f"{list(shape)} does not fit; change --input-shape, or export the "
                "model with that shape"
            )
        named = {d: size for d, size in pairs if isinstance(d, str) and d != "?"} | named
    return named


def _fix_batch(
    shapes: Mapping[str, list[Dimension] | None],
    named: dict[Dimension, int],
    batch_size: int,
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
            f"{source}: the first dimension is fixed at {firsts[0]}, not "
            f"{batch_size}; drop --batch-size, or export the model with that size"
        )

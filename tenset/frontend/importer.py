"""Import an ONNX model as a list of actions, most of them calls of compute graphs.

To follow a model through: `ports` gives its inputs their sizes; `traversal` visits its nodes and
folds the constant ones; `translate` turns each of the others into stages on views (`tensor`), which
a `builder` collects; `fusion` groups the stages into kernels; and `assembly` makes each a graph.
`facts` has what is known of open sizes, and `control` joins branches and loops.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import onnx

from tenset.errors import TensetError
from tenset.frontend.blocks import closed
from tenset.frontend.builder import Builder
from tenset.frontend.metadata import metadata_of
from tenset.frontend.network import Block, Network, Room
from tenset.frontend.nodes import has_quantized_nodes
from tenset.frontend.ports import (
    Given,
    fixed_values,
    growing_axes,
    input_ports,
    labels_of,
    type_error,
)
from tenset.frontend.tensor import Tensor
from tenset.frontend.traversal import translate_model
from tenset.program.dtype import DType
from tenset.program.expression import cast
from tenset.program.size import is_open
from tenset.runtime.ports import Port


def import_network(
    model: onnx.ModelProto,
    source: str,
    input_shapes: Mapping[str, Sequence[Given]] = MappingProxyType({}),
    batch_size: Given | None = None,
    input_values: Mapping[str, float] = MappingProxyType({}),
    keeps_all: bool | Collection[str] = False,
    unrolls: bool = False,
    dots: Collection[str] = (),
    joins: bool = True,
    merges_siblings: bool = False,
) -> Network:
    """`source` names the file in errors. In `input_shapes`, "" stands for the only input.

    With `keeps_all`, every node's result is an output, where it can be one; it may also name them.
    With `unrolls`, recurrent layers of fixed sizes have no loop, so the network stays fixed.
    Integer products take the form that suits `dots`, the target's. All give the same integers.
    Without `joins`, the kernels are those of the releases that gave each float product its own.
    With `merges_siblings`, products of one input are one even so, as for a GPU.
    """
    graph = model.graph
    names = [value.name for value in graph.output]
    inner = [name for node in graph.node for name in node.output] if keeps_all else []
    inner = inner if isinstance(keeps_all, bool) else [x for x in inner if x in keeps_all]
    fixed = fixed_values(graph, source, input_values)
    builder = Builder([*(value.name for value in graph.input), *names, *inner], dots)
    builder.is_quantized, builder.joins = has_quantized_nodes(model), joins
    builder.merges_siblings = merges_siblings
    inputs = input_ports(graph, source, input_shapes, batch_size, fixed, builder.input_symbol)
    rooms = {
        name: Room(axis, builder.input_symbol(name, "room"))
        for name, axis in growing_axes(graph, inputs).items()
    }
    with builder.inside(builder.scope):
        values = {port.name: _input(builder, port, rooms.get(port.name)) for port in inputs}
        values |= {name: builder.constant(value) for name, value in fixed.items()}
        found = translate_model(model, source, builder, values, inner, unrolls)
        names += [name for name in set(inner) - set(names) if _can_be_output(found.get(name))]
        results = _outputs(names, found, source, builder)
        network = Network(
            inputs,
            tuple(Port(name, x.shape, str(x.declared)) for name, x in results.items()),
            (),
            {},
            builder.index_limits,
            input_values=fixed,
            is_quantized=builder.is_quantized,
            dots=tuple(dots),
            joins=joins,
            merges_siblings=merges_siblings,
            onnx=metadata_of(model),
        )
        if builder.is_fixed and all(x.size for x in results.values()):
            block = _fixed_block(builder, results)
        else:
            network, block = _opened(network, builder, results)
            network = replace(network, input_rooms=rooms, output_labels=labels_of(graph))
    constants = {
        buffer: np.ascontiguousarray(builder.constants[buffer])
        for buffer in block.links.reads
        if buffer in builder.constants
    }
    return replace(network, actions=block.actions, constants=constants)


def _input(builder: Builder, port: Port, room: Room | None) -> Tensor:
    if 0 in port.shape:
        return builder.empty(port.shape, port.dtype)
    return Tensor.with_room(*port, room) if room else builder.widened(Tensor.of(*port))


def _outputs(
    names: Sequence[str], found: Mapping[str, object], source: str, builder: Builder
) -> dict[str, Tensor]:
    results: dict[str, Tensor] = {}
    for name in names:
        if not isinstance(result := found.get(name), Tensor):
            raise TensetError(
                f"{source}: output {name!r} is not a tensor; export the model without it"
            )
        if result.declared not in list(DType):
            raise type_error(f"{source}: output {name!r} is", result.declared)
        if name in results:
            raise TensetError(f"{source}: lists output {name!r} twice; list it once")
        results[name] = builder.current(result)
    return results


def _fixed_block(builder: Builder, results: Mapping[str, Tensor]) -> Block:
    """A kernel of its own writes each output."""
    renamed: dict[str, str] = {}
    for name, result in results.items():
        buffer = result.window.buffer
        is_ready = result.is_contiguous and result.stored == result.declared
        if buffer not in builder.drafts or buffer in renamed or not is_ready:
            buffer = _as_output(builder, result).window.buffer
        renamed[buffer] = name
    return closed(builder, builder.scope, [*renamed], renamed=renamed)


def _opened(
    network: Network, builder: Builder, results: Mapping[str, Tensor]
) -> tuple[Network, Block]:
    rooms = {name: x.room for name, x in results.items() if x.room}
    buffers = []
    for x in results.values():
        is_ready = x.size and x.stored == x.declared and (x.room or x.is_contiguous)
        buffers.append((x if is_ready else _as_output(builder, x)).window.buffer)
    sizes = [size for x in results.values() for size in x.shape if is_open(size)]
    block = closed(builder, builder.scope, buffers, sizes + [r.length for r in rooms.values()])
    current = builder.scope.facts.current
    accepted = tuple(p._replace(shape=tuple(map(current, p.shape))) for p in network.inputs)
    return replace(network, results=block.results, output_rooms=rooms, accepted=accepted), block


def _as_output(builder: Builder, x: Tensor) -> Tensor:
    dtype = DType(x.declared)
    if not x.size:
        return builder.constant(np.zeros(0, dtype))
    return builder.compute("copy", x.shape, lambda *at: cast(x(*at), dtype), fold=False)


def _can_be_output(value: object) -> bool:
    return isinstance(value, Tensor) and bool(value.size) and value.declared in list(DType)

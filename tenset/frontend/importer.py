"""Import an ONNX model as a sequence of compute graphs.

To follow a model through: `ports` fixes its inputs; `traversal` visits its nodes and folds the
constant ones; `translate` turns each of the others into stages on views (`tensor`), which a
`builder` collects; `fusion` groups the stages into kernels; and `assembly` makes each a graph.
"""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import onnx

from tenset.errors import TensetError
from tenset.frontend.assembly import assemble
from tenset.frontend.builder import Builder
from tenset.frontend.fusion import partition
from tenset.frontend.network import Network
from tenset.frontend.ports import input_ports, type_error
from tenset.frontend.tensor import Tensor
from tenset.frontend.traversal import translate_model
from tenset.program.dtype import DType
from tenset.program.expression import cast
from tenset.runtime.ports import Port


def import_network(
    model: onnx.ModelProto,
    source: str,
    input_shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({}),
    batch_size: int | None = None,
    keeps_all: bool = False,
) -> Network:
    """`source` names the file in errors. In `input_shapes`, "" stands for the only input.

    With `keeps_all`, every node's result is an output, where it can be one.
    """
    _refuse_quantized(model, source)
    inputs = input_ports(model.graph, source, input_shapes, batch_size)
    names = [value.name for value in model.graph.output]
    inner = [name for node in model.graph.node for name in node.output] if keeps_all else []
    builder = Builder([*(port.name for port in inputs), *names, *inner])
    values = {
        port.name: builder.constant(np.zeros(port.shape, port.dtype))
        if 0 in port.shape
        else builder.widened(Tensor.of(*port))
        for port in inputs
    }
    results = translate_model(model, source, builder, values)
    outputs: dict[str, Port] = {}
    renamed: dict[str, str] = {}
    names += [name for name in set(inner) - set(names) if _can_be_output(results.get(name))]
    for name in names:
        result = results.get(name)
        if not isinstance(result, Tensor) or not result.size:
            raise TensetError(
                f"{source}: output {name!r} is empty or is not a tensor; "
                "export the model without it"
            )
        if result.declared not in list(DType):
            raise type_error(f"{source}: output {name!r} is", result.declared)
        if name in outputs:
            raise TensetError(f"{source}: lists output {name!r} twice; list it once")
        outputs[name] = Port(name, result.shape, str(result.declared))
        buffer = result.window.buffer
        is_ready = result.is_contiguous and result.stored == result.declared
        if buffer not in builder.drafts or buffer in renamed or not is_ready:
            buffer = _as_output(builder, result).window.buffer
        renamed[buffer] = name
    checks = {buffer for buffer, draft in builder.drafts.items() if draft.error}
    nodes = tuple(
        assemble(group, builder.constants, renamed)
        for group in partition(builder.drafts, checks | set(renamed))
    )
    constants = {
        buffer: np.ascontiguousarray(builder.constants[buffer])
        for node in nodes
        for buffer in node.buffers
        if buffer in builder.constants
    }
    return Network(inputs, tuple(outputs.values()), nodes, constants, builder.index_limits)


def _as_output(builder: Builder, x: Tensor) -> Tensor:
    dtype = DType(x.declared)
    return builder.compute("copy", x.shape, lambda *at: cast(x(*at), dtype), fold=False)


def _can_be_output(value: object) -> bool:
    return isinstance(value, Tensor) and value.size > 0 and value.declared in list(DType)


def _refuse_quantized(model: onnx.ModelProto, source: str) -> None:
    marks = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention", "Bnb4")
    operators = {node.op_type for node in model.graph.node}
    operators -= {function.name for function in model.functions}
    if found := sorted(name for name in operators if any(mark in name for mark in marks)):
        raise TensetError(
            f"{source}: is quantized (it uses {', '.join(found)}); "
            "use the float32 model that it was made from"
        )

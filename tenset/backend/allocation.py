"""Memory for the stages that are computed inside loops."""

from collections.abc import Mapping
from typing import Any

from tvm import tirx

from tenset.backend.executable import ALIGNMENT
from tenset.backend.storage import Buffer
from tenset.backend.values import Values, as_address, flat_buffer, integer, view
from tenset.program.size import is_open

_CPU, _FLOAT32 = (1, 0), (2, 32)  # as DLPack numbers them
_SMALL_BYTES = 4096  # LLVM can keep such a buffer in registers only while its address is not taken
_OPEN_BYTES = (
    2 << 20
)  # of the stack, for all stages of open sizes; past its share one takes the heap
_SKEW_BYTES = 17 * ALIGNMENT  # so that they do not all start in the same sets of the cache


def allocated(name: str, values: Values, is_partial: bool = False) -> list[Any]:
    """The statements that give a stage its memory, unless it is at the root.

    A tile that is only partly written is cleared first. Else LLVM would keep the rest in registers
    from one tile to the next, and the whole tiles between would spill.
    """
    buffer, body = values.buffers[name], list[Any]()
    if buffer.home == "stack" and buffer.is_fixed and buffer.nbytes <= _SMALL_BYTES:
        values.tensors[name] = flat_buffer("local", buffer.dtype, buffer.size)
        nbytes, zero = integer(buffer.size * buffer.dtype.itemsize), tirx.const(0, "uint8")
        arguments = values.tensors[name].data, zero, nbytes, tirx.const(False)
        clear = tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.memset", *arguments))
        return [tirx.AllocBuffer(values.tensors[name]), *[clear] * is_partial]
    if buffer.home == "heap":
        address = _on_heap(buffer, values)
    elif buffer.home != "stack":
        return []
    elif buffer.is_fixed:
        address = _on_stack(buffer.nbytes, body)
    else:
        sides = _on_stack(_share(values.buffers), body), _on_heap(buffer, values)
        address = tirx.if_then_else(_fits(buffer, values), *sides)
    values.tensors[name] = view("local", buffer.dtype, buffer.size, address, body)
    return body


def freed(name: str, values: Values) -> list[Any]:
    buffer = values.buffers[name]
    if buffer.home != "heap" and (buffer.home != "stack" or not is_open(buffer.size)):
        return []
    block = values.tensors[name].data
    free = tirx.Evaluate(tirx.call_extern("int32", "TVMBackendFreeWorkspace", *_CPU, block))
    if buffer.home == "heap":
        return [free]
    return [tirx.IfThenElse(tirx.Not(_fits(buffer, values)), free, None)]


def _share(buffers: Mapping[str, Buffer]) -> int:
    """Totals of long sums join the buffers late, and do not count."""
    count = sum(
        each.home == "stack" and not each.is_fixed and bool(each.origin)
        for each in buffers.values()
    )
    return _OPEN_BYTES // 4096 // max(count, 2) * 4096 - _SKEW_BYTES


def _fits(buffer: Buffer, values: Values) -> Any:
    return tirx.LE(values.size(buffer.nbytes), integer(_share(values.buffers)))


def _on_stack(nbytes: int, body: list[Any]) -> Any:
    """TVM aligns the stack to 16 bytes only."""
    block, mask = (
        flat_buffer("block", "uint8", nbytes + ALIGNMENT),
        tirx.const(ALIGNMENT - 1, "uint64"),
    )
    body.append(tirx.AllocBuffer(block))
    return (as_address(block.data) + mask) & ~mask


def _on_heap(buffer: Buffer, values: Values) -> Any:
    size = tirx.Cast("uint64", values.size(buffer.nbytes))
    return as_address(
        tirx.call_extern("handle", "TVMBackendAllocWorkspace", *_CPU, size, *_FLOAT32)
    )

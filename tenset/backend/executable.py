"""A compiled network: kernels, weights, and a plan of which memory each call touches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from tenset.program.target import Target
from tenset.runtime.manifest import Bounds, Ranges
from tenset.runtime.ports import Port

ALIGNMENT = 64  # of every offset, and of the weights and the arena themselves
ANNOUNCE = "tenset_announce"  # see runtime/driver/driver.h


@dataclass(frozen=True)
class Kernel:
    """An object file with `int32 symbol(void *argument, ..., void *scratch)`; 0 is success.

    It may call libm, and runs its parallel loops through TVM's `__TVMBackendParallelLaunch`
    pointer, after a call of `ANNOUNCE`. Inputs and outputs need only their elements' alignment.
    """

    symbol: str
    object_code: bytes
    scratch_bytes: int


class Place(NamedTuple):
    area: Literal["input", "output", "weights", "arena"]
    at: int  # the number of an input or output, else an offset in bytes


@dataclass(frozen=True)
class Call:
    name: str  # its task's
    kernel: Kernel
    places: tuple[Place, ...]  # the inputs, the output, the scratch
    error: str = ""  # if set, the output is one int32, and any value but 0 ends the run with this


class Step(NamedTuple):
    """runtime/driver/open/open.h lists the kinds, and the operands of each."""

    kind: str
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Script:
    """What a network with open sizes or control flow does, and the tables that its steps index."""

    steps: tuple[Step, ...]
    first_slots: tuple[int, ...]  # the value of each size before a run
    buffer_count: int
    weight_offsets: tuple[int, ...]
    messages: tuple[str, ...]
    kernels: tuple[tuple[Kernel, int], ...]  # each with its count of arguments
    natives: tuple[str, ...]
    reals: tuple[float, ...]
    call_names: tuple[str, ...]  # the task of each of the network's nodes, and then each native
    inputs: tuple[Port, ...]  # as the library shows them
    outputs: tuple[Port, ...]
    ranges: Ranges
    room_axes: tuple[int, ...]  # of the inputs and then the outputs; -1 for none
    sample: Mapping[str, Any]  # as the Network has it


@dataclass(frozen=True)
class Executable:
    target: Target
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    calls: tuple[Call, ...]
    weights: Iterable[tuple[int, np.ndarray]]  # by rising offset; each pass may pack them anew
    weights_bytes: int
    arena_bytes: int
    index_limits: Mapping[str, int] = field(default_factory=dict)  # as the Network has them
    input_values: Mapping[str, np.ndarray] = field(default_factory=dict)  # likewise
    script: Script | None = None  # unless the network is fixed; it has no `calls` or arena then
    constants_digest: str = ""  # as the Network has it
    bounds: Bounds | None = None
    onnx: Mapping[str, Any] = field(default_factory=dict)  # as the Network has it

    @property
    def kernels(self) -> dict[Kernel, int]:
        """Each with its count of arguments."""
        if self.script:
            return dict(self.script.kernels)
        return {call.kernel: len(call.places) for call in self.calls}

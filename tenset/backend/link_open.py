"""A network with open sizes or control flow, and its kernels, to an executable.

Its actions become the steps of a script, which runtime/driver/open/open.h describes.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import TypeVar

from tenset.backend.executable import Executable, Kernel, Script
from tenset.backend.family import Family
from tenset.backend.lifetimes import last_uses, output_flows
from tenset.backend.script import ScriptWriter, words_in
from tenset.backend.shared_weights import SharedWeights
from tenset.backend.shown_ports import input_ranges, shown_inputs, shown_outputs
from tenset.frontend.network import (
    Action,
    Append,
    Block,
    Branch,
    Draw,
    Guard,
    Loop,
    Native,
    Network,
    Node,
    Read,
)
from tenset.program.dtype import DType
from tenset.program.graph import ComputeGraph
from tenset.program.size import Symbol, atom_of, bounds, symbols_of
from tenset.program.target import Target

Key = TypeVar("Key", bound=Hashable)


def link_open(
    network: Network, families: Mapping[ComputeGraph, Family], target: Target
) -> Executable:
    """`families` has each node's graph."""
    linker = _Linker(network, families)
    return Executable(
        target,
        network.inputs,
        network.outputs,
        calls=(),
        script=linker.script(),
        weights=linker.weights,
        weights_bytes=linker.weights.offsets[-1],
        arena_bytes=0,
        index_limits=network.index_limits,
        input_values=network.input_values,
        constants_digest=network.constants_digest,
        onnx=network.onnx,
    )


def _number_in(table: dict[Key, int], key: Key) -> int:
    return table.setdefault(key, len(table))


class _Linker:
    def __init__(self, network: Network, families: Mapping[ComputeGraph, Family]) -> None:
        self.weights = SharedWeights(network.constants)
        self._network, self._families = network, families
        self._writer, self._flows = ScriptWriter(), output_flows(network)
        self._inputs = {port.name: number for number, port in enumerate(network.inputs)}
        self._buffers: dict[Hashable, int] = {}
        self._messages: dict[str, int] = {}
        self._kernels: dict[tuple[Kernel, int], int] = {}  # with its count of arguments
        self._natives: dict[str, int] = {}
        self._reals: list[float] = []
        self._node_calls: list[str] = []
        self._native_calls: list[str] = []  # numbered after all nodes

    def script(self) -> Script:
        network, writer = self._network, self._writer
        given = self._take_inputs()
        guards = list(takewhile(lambda action: isinstance(action, Guard), network.actions))
        self._run(guards, (), ())
        outputs = dict(enumerate(network.outputs, len(network.inputs)))
        late = [
            number
            for number, port in outputs.items()
            if any(symbol.number not in given for symbol in symbols_of(*port.shape))
        ]
        for number in [each for each in outputs if each not in late]:
            self._set_shape(number, outputs[number].shape)
        writer.emit("SHAPES_KNOWN", not late)
        kept = self._run(network.actions[len(guards) :], network.results, ())
        for number in late:
            self._set_shape(number, outputs[number].shape)
        for (number, port), result in zip(outputs.items(), network.results, strict=True):
            room = network.output_rooms.get(port.name)
            writer.emit("RESULT", number, self._buffer(result), writer.size(room[1] if room else 0))
        self._drop(kept)
        writer.emit("END")
        rooms = [network.input_rooms.get(port.name) for port in network.inputs]
        rooms += [network.output_rooms.get(port.name) for port in network.outputs]
        return Script(
            steps=tuple(writer.steps),
            first_slots=tuple(writer.first_slots),
            buffer_count=len(self._buffers),
            weight_offsets=tuple(self.weights.offsets),
            messages=tuple(self._messages),
            kernels=tuple(self._kernels),
            natives=tuple(self._natives),
            reals=tuple(self._reals),
            call_names=(*self._node_calls, *self._native_calls),
            inputs=shown_inputs(network),
            outputs=shown_outputs(network),
            ranges=input_ranges(network),
            room_axes=tuple(room.axis if room else -1 for room in rooms),
            sample=network.sample,
        )

    def _take_inputs(self) -> set[int]:
        """Returns the numbers of the symbols that they define."""
        writer, unused, given = self._writer, self._writer.variable(), set()

        def slot_of(size: int) -> int:
            if not isinstance(symbol := atom_of(size), Symbol):
                return unused
            given.add(symbol.number)
            return writer.define(symbol)

        for number, port in enumerate(self._network.inputs):
            room = self._network.input_rooms.get(port.name)
            axes = [word for size in port.shape for word in (slot_of(size), *bounds(size))]
            buffer = _number_in(self._buffers, port.name)
            writer.emit("INPUT", number, buffer, slot_of(room.length if room else 0), *axes)
        return given

    def _set_shape(self, port: int, shape: Sequence[int]) -> None:
        for part in (shape, *((size,) for size in shape)):
            self._writer.limit(part)
        self._writer.emit("SHAPE", port, *map(self._writer.size, shape))

    def _buffer(self, name: str) -> int:
        if name in self._network.constants:
            return ~self.weights.plain(name)
        return _number_in(self._buffers, name)

    def _message(self, text: str) -> int:
        return _number_in(self._messages, text) if text else -1

    def _drop(self, names: Collection[str]) -> None:
        if names:
            self._writer.emit("DROP", *map(self._buffer, names))

    def _run(
        self, actions: Sequence[Action], results: Collection[str], inherited: Iterable[str]
    ) -> list[str]:
        """Drops each buffer that it writes or inherits after its last use, but for those among the
        results, which it returns."""
        ending = last_uses(actions, results, inherited)
        self._drop(ending.get(-1, ()))
        for at, action in enumerate(actions):
            names = ending.get(at, [])
            if isinstance(action, Branch):  # the rest of a network may be inside one
                self._branch(action, [name for name in names if name not in action.results])
                names = [name for name in names if name in action.results]
            else:
                self._act(action)
            self._drop(names)
        return ending.get(len(actions), [])

    def _act(self, action: Action) -> None:
        writer = self._writer
        match action:
            case Node():
                self._call(action)
            case Guard():
                named = (self._inputs[name] for name in action.inputs if name in self._inputs)
                message = _number_in(self._messages, action.error)
                writer.emit("GUARD", writer.size(action.condition), message, *named)
            case Read(buffer, dtype, symbols):
                slots = (
                    slot
                    for each in symbols
                    for slot in (writer.define(each), *map(writer.constant, (each.low, each.high)))
                )
                writer.emit(
                    "READ", self._buffer(buffer), dtype.itemsize, dtype.range[0] < 0, *slots
                )
            case Draw(symbol, seed):
                signed = ((seed or 0) + 2**63) % 2**64 - 2**63
                writer.emit(
                    "DRAW", writer.define(symbol), seed is not None, writer.constant(signed)
                )
            case Append():
                sizes = [*map(writer.size, action.links.sizes)]
                result = self._buffer(action.result), self._flows.get(action.result, -1)
                sources = map(self._buffer, action.links.reads)
                writer.emit("APPEND", *result, *sources, writer.define(action.new_room), *sizes)
            case Native():
                self._native(action)
            case Loop():
                self._loop(action)

    def _take(self, name: str, bytes_slot: int) -> None:
        self._writer.emit("TAKE", self._buffer(name), self._flows.get(name, -1), bytes_slot)

    def _call(self, node: Node) -> None:
        writer, graph, family = self._writer, node.graph, self._families[node.graph]
        parameters = tuple(map(writer.size, node.sizes))
        for stage in graph.stages:
            writer.limit(stage.shape, parameters)
            for axis in stage.reduce_axes:
                writer.limit([axis.extent], parameters)
        output_bytes = writer.count(graph.output.shape, parameters, graph.output.dtype.itemsize)
        *inputs, output = node.buffers
        versions: list[int] = []
        for version in family.versions:
            kernel = version.compiled.kernel
            versions.append(_number_in(self._kernels, (kernel, len(node.buffers) + 2)))
            versions.append(writer.size(kernel.scratch_bytes, parameters))
            for position, (name, stage) in enumerate(zip(inputs, graph.inputs, strict=True)):
                versions.append(
                    ~self.weights.for_kernel(name, version.compiled, position, stage)
                    if name in self._network.constants
                    else self._buffer(name)
                )
            versions.append(self._buffer(output))
        choice = self._choice(family, parameters), writer.size(family.is_parallel, parameters)
        self._take(output, output_bytes)
        call = len(self._node_calls), self._message(node.error), *choice, output_bytes
        writer.emit("CALL", *call, len(parameters), len(node.buffers), *parameters, *versions)
        self._node_calls.append(family.name)

    def _choice(self, family: Family, parameters: tuple[int, ...]) -> int:
        """The slot that says which version to call."""
        writer = self._writer
        if len(family.versions) == 1:
            return writer.constant(0)
        extents = [writer.size(extent, parameters) for extent in family.extents]
        conditions = [writer.size(version.condition, parameters) for version in family.versions]
        operands = [len(extents), *extents]
        for version, condition in zip(family.versions, conditions, strict=True):
            tuned_at = version.tuned_at or [1] * len(extents)
            operands += condition, bool(version.tuned_at), *map(writer.constant, tuned_at)
        return writer.computed("NEAREST", operands, extents + conditions)

    def _native(self, native: Native) -> None:
        writer, output_bytes = self._writer, []
        for port in native.inputs + native.outputs:
            writer.limit(port.shape)
        for port in native.outputs:
            output_bytes.append(writer.count(port.shape, scale=DType(port.dtype).itemsize))
            self._take(port.name, output_bytes[-1])
        writer.emit(
            "NATIVE",
            len(self._network.nodes) + len(self._native_calls),
            self._message(native.error),
            _number_in(self._natives, native.name),
            len(self._reals),
            *map(len, (native.inputs, native.outputs, native.numbers)),
            *(self._buffer(port.name) for port in native.inputs + native.outputs),
            *output_bytes,
            *map(writer.size, native.numbers),
        )
        self._reals += native.reals
        self._native_calls.append(native.name)

    def _block(
        self, block: Block, action: Branch | Loop, slots: Sequence[int], inherited: Iterable[str]
    ) -> None:
        """Then hands its results to the action's buffers and its sizes to `slots`. Those of a loop
        may be among what it hands over, so they go through others first."""
        writer = self._writer
        kept = self._run(block.actions, block.results, inherited)
        values, buffers = [*map(writer.size, block.sizes)], [*map(self._buffer, block.results)]
        passing: list[int] = []
        if not set(slots).isdisjoint(values):
            for at, value in enumerate(values):
                values[at] = writer.variable()
                writer.emit("COPY", values[at], value)
        if not set(action.results).isdisjoint(block.results):
            passing = [_number_in(self._buffers, at) for at in range(len(buffers))]
            for other, buffer in zip(passing, buffers, strict=True):
                writer.emit("SHARE", other, buffer)
            self._drop(kept)
        for slot, value in zip(slots, values, strict=True):
            writer.emit("COPY", slot, value)
        for name, buffer in zip(action.results, passing or buffers, strict=True):
            writer.emit("SHARE", self._buffer(name), buffer)
        if dropped := passing or [*map(self._buffer, kept)]:
            writer.emit("DROP", *dropped)

    def _branch(self, branch: Branch, inherited: Sequence[str]) -> None:
        writer = self._writer
        condition, slots = writer.size(branch.condition), [*map(writer.define, branch.symbols)]
        with writer.block() as then:
            self._block(branch.then, branch, slots, inherited)
        with writer.block() as otherwise:
            self._block(branch.otherwise, branch, slots, inherited)
        writer.emit("SKIP_UNLESS", condition, words_in(then) + 3)  # and the SKIP
        writer.steps.extend(then)
        writer.emit("SKIP", words_in(otherwise))
        writer.steps.extend(otherwise)

    def _loop(self, loop: Loop) -> None:
        writer, symbols = self._writer, (loop.counter, *loop.symbols)
        count, (counter, *slots) = writer.size(loop.count), map(writer.define, symbols)
        self._block(loop.start, loop, slots, ())
        writer.emit("COPY", counter, writer.constant(0))
        with writer.block(is_repeated=True) as body:
            for symbol in symbols:
                writer.define(symbol)
            self._block(loop.body, loop, slots, loop.results)
        for symbol in symbols:
            writer.define(symbol)
        start = len(writer.steps)
        writer.emit("TURN", counter, count, slots[0], words_in(body) + 4)  # and the REPEAT
        writer.steps.extend(body)
        writer.emit("REPEAT", counter, words_in(writer.steps[start:]) + 4)

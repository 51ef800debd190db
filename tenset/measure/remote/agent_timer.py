"""The twin of timer.py: what that does in a worker, done by an agent.

TVM's RPC copies byte by byte, which is slow even on loopback. So a task's arrays are sent once,
and the agent packs each kernel's weights and compares its output.
"""

import math
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.linker import kernel_library
from tenset.backend.storage import Packing, aligned
from tenset.measure.example import Examples, Inputs, is_pooled, tolerance_of
from tenset.measure.remote.agent import POOL, Agent, Request, periodic_rows
from tenset.measure.shares import SHARE
from tenset.measure.timer import MAX_RUNS, POOL_BYTE, counted
from tenset.program.evaluate import tabulate
from tenset.program.graph import ComputeGraph, Stage
from tenset.program.operators.blocked import Layout, layout_of

OUTPUT, SCRATCH, _EXPECTED, _TRANSPOSED, _FIRST_WEIGHT = 1, 2, 3, 4, 5
_FIRST_KEPT, _FIRST_OF_BATCH = 256, 1024
_KEPT_BYTES, _KEPT_ARRAYS = 256 << 20, 256


class AgentTimer:
    def __init__(self, agent: Agent, architecture: str) -> None:
        self.agent, self._architecture, self._examples = agent, architecture, Examples()
        self.timeout = math.inf  # of the next call
        self.forget()

    def forget(self) -> None:
        """The agent is a new one."""
        self._pool_bytes = 0
        self._kept: dict[tuple[str, str], tuple[int, int]] = {}  # slot and bytes; the latest last

    def begin_batch(
        self, graph: ComputeGraph, threads: int, scratch_bytes: int, inputs: Inputs = None
    ) -> bool:
        self._example, self._threads = self._examples.of(graph, inputs), threads
        self._digest = graph.digest + " given" * self._example.is_given
        self._slots = count(_FIRST_OF_BATCH)
        self._calls: dict[str, list[int]] = {}  # a kernel's slot, and then its arguments
        for key in [key for key in self._kept if key[0] != self._digest]:
            nbytes = sum(nbytes for _, nbytes in self._kept.values())
            if nbytes > _KEPT_BYTES or len(self._kept) > _KEPT_ARRAYS:
                self.agent.fill(self._kept.pop(key)[0], 0)
        self.agent.fill(SCRATCH, scratch_bytes)
        return self._example.is_finite

    def _sent(self, name: str, make: Callable[[], np.ndarray], is_derived: bool = False) -> int:
        """The slot of one of the task's arrays."""
        key = self._digest, name
        if key not in self._kept:
            taken = {slot for slot, _ in self._kept.values()}
            slot, array = next(n for n in count(_FIRST_KEPT) if n not in taken), make()
            (self._store_derived if is_derived else self.agent.store)(slot, array)
            self._kept[key] = slot, array.nbytes
        self._kept[key] = self._kept.pop(key)
        return self._kept[key][0]

    def _store_derived(self, slot: int, weights: np.ndarray) -> None:
        """Winograd's weights repeat only with channels and filters in the original's order."""
        if periodic_rows(weights) is not None:
            self.agent.store(slot, weights)
            return
        self.agent.store(_TRANSPOSED, np.ascontiguousarray(weights.swapaxes(-1, -2)))
        *rows, channels, filters = weights.shape
        shape = math.prod(rows), channels, filters
        self._gather(slot, _TRANSPOSED, weights.itemsize, shape, (channels * filters, 1, channels))

    def _input(self, position: int, original: Stage, compiled: CompiledKernel) -> tuple[int, int]:
        """Its slot, and the bytes that a timed run takes from the pool in its place, if any."""
        values, stage = self._example.inputs[position], compiled.graph.inputs[position]
        packing, layout = compiled.packings[position], layout_of(stage)
        if layout:
            plain = self._sent(f"{position} ", lambda: values)
            self._block(slot := next(self._slots), plain, stage, layout)
            return slot, 0
        slot = self._sent(
            f"{position} {stage.recipe}",
            lambda: compiled.derived(position, values, original),
            bool(stage.recipe),
        )
        size = stage.size
        if packing:
            size = self._pack(_FIRST_WEIGHT + position, slot, stage, packing)
            slot = _FIRST_WEIGHT + position
        return slot, aligned(stage.dtype.itemsize * size) * is_pooled(compiled.graph, stage)

    def _pack(self, slot: int, source: int, stage: Stage, packing: Packing) -> int:
        tables = [
            np.clip(tabulate(index, packing.axes, {}), 0, size - 1)[None]
            * math.prod(stage.shape[at + 1 :])
            for at, (index, size) in enumerate(zip(packing.load.indices, stage.shape, strict=True))
        ]
        shape = [1, *(axis.extent for axis in packing.axes)]
        self.agent.gather(slot, source, stage.dtype.itemsize, shape, tables or [np.zeros(1)])
        return math.prod(shape)

    def _block(self, slot: int, source: int, stage: Stage, layout: Layout) -> None:
        batch, pixels, blocks, block = layout.plain_shape(size := stage.size)
        shape, strides = (batch, blocks, pixels, block), (size // batch, block, blocks * block, 1)
        self._gather(slot, source, stage.dtype.itemsize, shape, strides)

    def _gather(
        self, slot: int, source: int, itemsize: int, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        tables = [*map(np.multiply, np.indices(shape, sparse=True), strides)]
        self.agent.gather(slot, source, itemsize, shape, tables)

    def check(self, graph: ComputeGraph, compiled: CompiledKernel) -> float:
        agent, kernel = self.agent, next(self._slots)
        library = kernel_library(self._architecture, compiled.kernel.object_code)
        agent.open(kernel, compiled.kernel.symbol, library)
        inputs = [self._input(at, stage, compiled) for at, stage in enumerate(graph.inputs)]
        # An element that the kernel skips, or reads before writing, must not pass on an old value.
        agent.fill(OUTPUT, self._example.output.nbytes)
        if compiled.kernel.scratch_bytes:
            agent.fill(SCRATCH, compiled.kernel.scratch_bytes)
        words = [kernel, self._threads, 1, 0, 0, *(slot for slot, _ in inputs), OUTPUT, SCRATCH]
        agent.ask(Request.TIME_KERNEL, words, seconds=self.timeout)
        timed = (-pooled or slot for slot, pooled in inputs)
        self._calls[compiled.kernel.symbol] = [kernel, *timed, OUTPUT, SCRATCH]
        return self._error(compiled)

    def _error(self, compiled: CompiledKernel) -> float:
        """The output is fetched only where a plain comparison does not clear it."""
        example, expected = self._example, self._example.expected
        if expected.dtype == np.float32 and example.is_finite:
            slot = self._sent("expected", lambda: expected)
            if layout := layout_of(compiled.graph.output):
                self._block(_EXPECTED, slot, compiled.graph.output, layout)
            difference = self.agent.largest_difference(
                OUTPUT, _EXPECTED if layout else slot, expected.size
            )
            if (error := difference / (float(np.abs(expected).max()) or 1)) <= tolerance_of(
                compiled.graph
            ):
                return error
        example.output[...] = self.agent.fetch(OUTPUT, example.output)
        compiled.restore(example.output)
        return example.error()

    def time_runs(self, symbol: str, seconds: float, network_weight_bytes: int) -> list[float]:
        kernel, *arguments = self._calls[symbol]
        needed = -sum(each for each in arguments if each < 0)
        cycle = max(network_weight_bytes, needed)
        if self._pool_bytes < cycle + needed:
            self.agent.fill(POOL, cycle + needed, POOL_BYTE)
            self._pool_bytes = cycle + needed
        words = [kernel, self._threads, MAX_RUNS + 1, int(seconds * 1e6), cycle, *arguments]
        if self._threads <= self.agent.most_threads:
            reply = self.agent.ask(Request.TIME_KERNEL, words, seconds=self.timeout)
            return counted(np.frombuffer(reply).tolist())
        reply = self.agent.ask(Request.TIME_SHARES, words, seconds=self.timeout)
        places = np.frombuffer(reply, count=MAX_RUNS + 1)
        samples, shares = places[places >= 0].tolist(), np.frombuffer(reply[places.nbytes :], SHARE)
        return counted(samples, np.split(shares, len(samples)))

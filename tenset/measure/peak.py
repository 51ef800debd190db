"""A fixed kernel that only multiplies and adds: the machine's peak, and a measure of its drift."""

from tenset.measure.device import Device
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.machine import machine_of
from tenset.search.writer import Writer


class Peak:
    def __init__(self, device: Device) -> None:
        machine = machine_of(device.target, device.threads)
        rows, columns, depth = machine.registers * 3 // 8, 2 * machine.lanes, 128  # all in L1
        a, b = placeholder("a", (rows, depth)), placeholder("b", (depth, columns))
        product = compute(
            "product",
            (device.threads, rows, columns),
            lambda _, i, j, repeat, k: a(i, k) * b(k, j),
            over=(512, depth),
        )
        self._graph = ComputeGraph.of([a, b, product], ["a", "b", "product"])
        writer = Writer(self._graph)
        local = writer.cache_write("product", 3)
        job, i, j, repeat, k = writer.loops(local)
        k0, k1 = writer.split(local, k, depth, 4)
        writer.reorder(local, [job, repeat, k0, k1, i, j])
        writer.unroll(local, k1)
        for stage in (local, "product"):
            writer.unroll(stage, i)
            writer.vectorize(stage, j)
        writer.parallel("product", job)
        writer.compute_at(local, "product", job)
        self._device, self._built = device, device.build([(self._graph, writer.steps)])

    def gflops(self) -> float:
        """Measured now; 0 if the kernel failed."""
        (result,) = self._device.run(self._graph, self._built, 0)
        return self._graph.flops / result.latency_seconds / 1e9

"""Attention with a running softmax, which backend/attention/ writes. Its steps say only that each
query goes through all stages; three pragmas give the sizes."""

import math

from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.program.operators.attention import attention_of
from tenset.program.size import ceil_divide
from tenset.program.steps import JOBS, QUERY_TILE, RUNNING_SOFTMAX
from tenset.search.presumed import Presuming
from tenset.search.sketch import Choose, Sketch
from tenset.search.writer import Writer

_TILE_ROWS = 6, 8, 12, 4
_BLOCK_BYTES = 64 << 10  # of keys and values
_COPY_ROWS = 5  # copying a head's keys and values takes as long as this many queries
_ROUNDS = (1, 2, 3, 4, 8)  # jobs for each core


def attention_rule(graph: ComputeGraph, machine: Machine) -> Sketch | None:
    is_variant = bool(graph.task_flops)  # which differs only by copies that this makes anyway
    if is_variant or not graph.output.axes[1:] or not (attention := attention_of(graph)):
        return None
    queries = math.prod(axis.extent for axis in attention.row_axes)
    heads = math.prod(axis.extent for axis in attention.batch_axes)
    fitting = (rows for rows in _TILE_ROWS if 2 * (rows + 1) < machine.registers)  # two vectors
    tiles = tuple(dict.fromkeys(min(rows, queries) for rows in fitting))
    key_bytes = 4 * (attention.depth_axis.extent + attention.axes[-1].extent)
    keys = max(_BLOCK_BYTES // key_bytes // 64 * 64, 64)
    output = graph.output.name

    def sketch(writer: Writer, choose: Choose) -> None:
        stages = [stage for stage in graph.stages if stage.body and stage.name != output]
        for stage in stages:
            if not stage.reduce_axes:
                writer.inline(stage.name)
        rows = writer.fuse(output, writer.loops(output)[: len(graph.output.axes) - 1])
        writer.parallel(output, rows)
        for stage in stages:
            if stage.reduce_axes:
                writer.compute_at(stage.name, output, rows)
        sizes = {
            RUNNING_SOFTMAX: choose("keys", (keys // 2, keys, 2 * keys)),
            QUERY_TILE: choose("queries", tiles),
            JOBS: choose("rounds", _ROUNDS) * machine.cores,
        }
        for name, size in sizes.items():
            writer.pragma(output, rows, f"{name}${size}")

    def slowest_core(choice: tuple[int, int]) -> float:
        """In queries. A tile of four has too few sums to hide their latency."""
        rows, rounds = choice
        count = ceil_divide(queries, rows)
        shares = min(max(rounds * machine.cores // heads, 1), count)
        job = ceil_divide(count, shares) * rows * (1.1 if rows == 4 else 1) + _COPY_ROWS
        return ceil_divide(heads * shares, machine.cores) * job

    rows, rounds = min(((rows, each) for rows in tiles for each in _ROUNDS), key=slowest_core)
    return Presuming(sketch, {"keys": keys, "queries": rows, "rounds": rounds})

"""A running softmax, whose loops backend/attention/ writes from three sizes."""

import math
from typing import Any

from tenset.learning.features.estimate.memory import behind, hits
from tenset.learning.features.estimate.sheet import Cpu, overlapped
from tenset.learning.features.estimate.threads import busiest

_MOST_VECTORS = 4  # across a register tile
_FEW_ROWS = 3  # which read the keys and values where they lie
_JOB_BYTES = 192 << 10
_SCORE_OPERATIONS = 18  # for a vector of scores: the peak, the power and the total
_ROW_OPERATIONS = 40  # for a row in each block: its peak across the lanes, and the shrinking
_COPY_OPERATIONS = 8  # for a vector of keys, with their transposition, and one of values


def _product_cycles(rows: float, vectors: float, most: float, cpu: Cpu) -> float:
    """For one term of so many vectors, in tiles that are at most `most` wide."""
    turns, tiles = max(cpu.vector_bytes / cpu.width_bytes, 1.0), math.ceil(vectors / most)
    arithmetic = max(rows * vectors * turns / cpu.multiply_adds, tiles * cpu.latency_cycles)
    loads = rows * tiles + vectors
    issuing = (rows * vectors + loads + 2 * tiles) / cpu.instructions
    return overlapped(overlapped(arithmetic, issuing), loads * turns / cpu.loads)


def estimate_attention(shape: Any, plan: Any, cpu: Cpu, root: Any) -> None:
    """Fills in the statement at the root. `plan` has the pragmas."""
    rows, turns = max(plan.query_tile, 1) * 1.0, max(cpu.vector_bytes / cpu.width_bytes, 1.0)
    most = max(min((cpu.registers - 1) // (rows + 1), _MOST_VECTORS), 1.0)
    depth, channels = math.ceil(shape.depth / cpu.lanes), math.ceil(shape.channels / cpu.lanes)
    row_bytes, tiles = (depth + channels) * cpu.vector_bytes, math.ceil(shape.queries / rows)
    wanted = max(plan.jobs // shape.heads, 1.0)
    needed = math.ceil(tiles / max(_JOB_BYTES // (row_bytes + 2 * cpu.vector_bytes) // rows, 1.0))
    shares = min(wanted * math.ceil(needed / wanted), tiles)
    jobs = shape.heads * shares
    own_tiles, taken = math.ceil(tiles / shares), busiest(jobs, cpu)
    vectors = math.ceil(shape.keys / cpu.lanes)
    blocks = math.ceil(shape.keys / max(plan.running_keys, 1))

    scores = blocks * shape.depth * _product_cycles(rows, vectors / blocks, most, cpu)
    values = shape.keys * _product_cycles(rows, channels, most, cpu)
    operations = vectors * (_SCORE_OPERATIONS + shape.score_operations)
    operations += blocks * (_ROW_OPERATIONS + 2 * channels) + _ROW_OPERATIONS + depth + channels
    softmax = rows * operations * turns / min(cpu.vector_operations, 3.0)
    copying = shape.keys * max(depth, channels) * _COPY_OPERATIONS * turns / 2 * (rows > _FEW_ROWS)
    root.nest_cycles = taken * (own_tiles * (scores + values + softmax) + copying)
    products = own_tiles * rows * (vectors * shape.depth + shape.keys * channels)
    root.multiplying = taken * products * turns / cpu.multiply_adds

    all_bytes = shape.keys * row_bytes
    again = own_tiles * all_bytes * (1 - hits(all_bytes / blocks / cpu.l1_bytes))
    read = all_bytes + own_tiles * rows * row_bytes
    root.near = taken * (read + again) / cpu.l2_rate
    root.far = taken * read * (1 - hits(taken * read / cpu.l2_bytes) / cpu.cores) / cpu.l3_rate
    root.stalls = behind(taken * copying, root.far)
    root.is_parallel = jobs > 1
    root.threads, root.launches, root.share = min(jobs, cpu.cores), 1, taken / jobs

"""A program's time, which is the sum of its launches, and the parts that `names.py` lists."""

from typing import Any

from tenset.learning.features.estimate.attention import estimate_attention
from tenset.learning.features.estimate.body import copy_footprints, find_body
from tenset.learning.features.estimate.core import count_cycles
from tenset.learning.features.estimate.memory import add_footprints, add_traffic, behind
from tenset.learning.features.estimate.sheet import CALL_CYCLES, Cpu, Sheet, overlapped
from tenset.learning.features.estimate.threads import launch_cycles, share_out
from tenset.learning.features.loops import State
from tenset.learning.features.statement import Context, Footprints
from tenset.learning.features.tables import Tables

_COLD_INSTRUCTION_CYCLES = 0.5  # about 7 bytes, from L3


def estimate_statement(
    tables: Tables,
    state: State,
    stage: int,
    context: Context,
    seen: Footprints,
    cpu: Cpu,
    sheet: Sheet,
) -> None:
    """While `seen` is its own, and after those that it reads."""
    copy_footprints(tables, state, stage, seen, sheet)
    find_body(tables, state, stage, context, seen, cpu, sheet)
    count_cycles(tables, state, stage, context, seen, cpu, sheet)


def _add_nests(tables: Tables, state: State, cpu: Cpu, sheet: Sheet) -> None:
    kernel_bytes = 0.0
    for statement in sheet.statements:
        statement.core_bytes = 0
    for stage in range(len(tables.stages) - 1, -1, -1):
        if tables.stages[stage].computed:
            own = sheet.statements[stage]
            own.nest_cycles = own.near = own.far = own.cold = 0
            own.stalls = own.cold_bytes = own.foreign = 0
            for level in range(state.plans[stage].depth):
                sheet.footprint_bytes[stage, level] = sheet.cycles_inside[stage, level] = 0
            share_out(tables, state, stage, cpu, sheet)
            add_footprints(tables, state, stage, sheet)
    for stage in range(len(tables.stages)):
        kernel_bytes += sheet.statements[stage].core_bytes
    for stage in range(len(tables.stages)):
        if tables.stages[stage].computed:
            add_traffic(tables, state, stage, kernel_bytes, cpu, sheet)


def _add_pipes(own: Any, share: float, out: Any) -> None:
    out.multiplying += own.multiplying * share
    out.computing += own.computing * share
    out.loading += own.loading * share
    out.storing += own.storing * share
    out.issuing += own.issuing * share
    out.waiting += own.waiting * share
    out.spilling += own.spilled * own.cycles * share
    out.code += own.code * _COLD_INSTRUCTION_CYCLES


def _add_launch(root: Any, cpu: Cpu, out: Any) -> float:
    smooth = overlapped(overlapped(root.nest_cycles, root.near), root.far + root.cold)
    alone, socket = smooth + root.stalls + root.foreign, root.cold_bytes / cpu.socket_rate
    # Cores queue for a busy socket, so its time never hides theirs, and idle cores always cost.
    stalls = alone + behind(alone, socket) - root.nest_cycles
    out.foreign += root.foreign
    launching = root.launches * launch_cycles(root.is_parallel, root.threads, cpu)
    out.l2 += root.near
    out.l3 += root.far
    out.memory += max(root.cold, socket)
    out.stalls += stalls
    out.launching += launching
    out.idling += (root.nest_cycles + stalls) * max(1 - 1 / (root.share * cpu.cores), 0.0)
    return root.nest_cycles + stalls + launching


def _describe_task(cpu: Cpu, out: Any) -> None:
    out.ideal_microseconds = cpu.ideal_cycles / cpu.gigahertz / 1000
    out.ideal_arithmetic = cpu.peak_cycles / cpu.ideal_cycles
    out.input_bytes, out.output_bytes = cpu.input_bytes, cpu.output_bytes
    out.weight_bytes, out.task_flops, out.stock_tvm = cpu.weight_bytes, cpu.flops, cpu.is_stock_tvm


def estimate_program(
    tables: Tables, state: State, main: int, cpu: Cpu, sheet: Sheet, out: Any
) -> float:
    """After all its statements. `out` starts as zeros, and gets the parts in cycles."""
    last = len(tables.stages) - 1
    plan, cycles = state.plans[last], CALL_CYCLES * 1.0
    if plan.running_keys and tables.attention[0].heads:
        root = sheet.statements[last]
        root.cold = root.cold_bytes = root.foreign = 0
        estimate_attention(tables.attention[0], plan, cpu, root)
        cycles += _add_launch(root, cpu, out)
        out.multiplying = out.computing = root.multiplying
        out.running_keys, out.query_tile = plan.running_keys, plan.query_tile
        out.attention_jobs = plan.jobs / cpu.cores
    else:
        _add_nests(tables, state, cpu, sheet)
        for stage in range(len(tables.stages)):
            if tables.stages[stage].computed:
                own = sheet.statements[stage]
                _add_pipes(own, own.filled * own.share, out)
                out.side_work += own.cycles * own.filled * own.share * (stage != main)
                cycles += _add_launch(own, cpu, out) if own.root == stage else 0.0
        cycles += out.code
    _describe_task(cpu, out)
    out.estimate = cycles / cpu.ideal_cycles
    return cycles

"""Programs to rows of numbers. Old records and new candidates alike pass through here.

Reading order: `names.py` (what the numbers mean), `encode.py` and `tables.py` (steps and graphs as
arrays), `loops.py` and `bounds.py` (steps to loops), and then to numbers: `statement.py`,
`layout.py`, `gpu.py` and `estimate/`. What `_featurize_all` calls keeps to the Python
of `compiler/`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tenset.errors import ProgramError
from tenset.learning.features.bounds import infer_bounds, is_for_gpu
from tenset.learning.features.compiler.machine_code import Compiled
from tenset.learning.features.encode import Encoded, encode
from tenset.learning.features.estimate.program import estimate_program, estimate_statement
from tenset.learning.features.estimate.sheet import Cpu, Sheet, cpu_of, new_sheet
from tenset.learning.features.gpu import add_global_traffic, describe_kernel
from tenset.learning.features.layout import describe_layout
from tenset.learning.features.loops import MAX_DEPTH, State, new_state, replay
from tenset.learning.features.names import (
    ESTIMATE_FEATURES,
    ESTIMATE_PARTS,
    FEATURE_NAMES,
    GPU_FEATURES,
    LAYOUT_FEATURES,
    PROGRAM_FEATURES,
    STATEMENT_FEATURES,
    STATEMENT_SLOTS,
)
from tenset.learning.features.statement import (
    Context,
    Footprints,
    describe_statement,
    region_elements,
)
from tenset.learning.features.tables import Tables, tables_of, task_flops
from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.program.steps import MAX_EXTENT, Steps

MISFIT = "steps do not fit the task"
TOO_LARGE = "a stage of over 2**48 iterations"

_LAST_FEATURES = GPU_FEATURES + LAYOUT_FEATURES + ESTIMATE_FEATURES
_PROGRAM = np.dtype([(name, np.float32) for name in PROGRAM_FEATURES + _LAST_FEATURES])
_STATEMENT = np.dtype([(name, np.float32) for name in STATEMENT_FEATURES])
_PROGRAM_WIDTH, _STATEMENT_WIDTH = len(PROGRAM_FEATURES), len(STATEMENT_FEATURES)
_LAST_WIDTH, _ESTIMATE_WIDTH, _PARTS = map(len, (_LAST_FEATURES, ESTIMATE_FEATURES, ESTIMATE_PARTS))


class Featurized(NamedTuple):
    values: np.ndarray  # float16 [program, feature]
    errors: list[str]  # why a program has no features, or ""


def featurize(
    graph: ComputeGraph,
    machine: Machine,
    programs: Sequence[Steps],
    packs_weights: bool = True,
    network_weight_bytes: int = 0,
) -> Featurized:
    """Unless the network's weights are given, they are more than a cache holds."""
    encoded = list(map(encode, programs))
    return featurize_encoded(graph, machine, encoded, packs_weights, network_weight_bytes)


def featurize_encoded(
    graph: ComputeGraph,
    machine: Machine,
    programs: Sequence[Encoded],
    packs_weights: bool,
    network_weight_bytes: int = 0,
) -> Featurized:
    values = np.zeros((len(programs), len(FEATURE_NAMES)), np.float32)
    if any(stage.iterations > MAX_EXTENT for stage in graph.stages):
        return Featurized(values.astype(np.float16), [TOO_LARGE] * len(programs))
    errors = [""] * len(programs)
    code = bytearray()
    groups: dict[tuple, list[tuple[int, int, int]]] = {}
    for row, program in enumerate(programs):
        if isinstance(program, str):
            errors[row] = program
        else:
            start = len(code)
            code += program[0]
            groups.setdefault(program[1], []).append((row, start // 4, len(code) // 4))
    flops, lanes = max(task_flops(graph), graph.output.size), machine.lanes_of(graph.precision)
    context = Context(
        float(lanes),
        float(machine.registers),
        float(machine.cores),
        float(machine.l1_bytes),
        float(machine.l2_bytes),
        float(flops),
        flops / (4 * lanes * machine.cores),
        bool(packs_weights),
    )
    words, cpu = (
        np.frombuffer(code, np.int32).astype(np.int64),
        cpu_of(machine, graph, network_weight_bytes),
    )
    for structure, members in groups.items():
        spans = np.array(members, np.int64)
        try:
            fits = _run(tables_of(graph, structure), words, spans, context, cpu, values)
        except (ProgramError, OverflowError):  # an index may have a factor past 64 bits
            fits = np.zeros(len(spans), bool)
        for row in spans[~fits, 0]:
            errors[row] = MISFIT
    # Datasets store float16. Rounding here too keeps a candidate on the same side of every split.
    np.fmin(np.fmax(values, 0, out=values), np.finfo(np.float32).max, out=values)
    values += 1
    return Featurized(np.log2(values, out=values).astype(np.float16), errors)


def _run(
    tables: Tables,
    code: np.ndarray,
    spans: np.ndarray,
    context: Context,
    cpu: Cpu,
    values: np.ndarray,
) -> np.ndarray:
    shape = (MAX_DEPTH + 2, max(int(tables.stages["accesses"].max()), 3))
    seen = Footprints(
        np.zeros(shape), np.zeros(shape), np.zeros(shape), np.zeros(shape[0]), np.zeros(shape[0])
    )
    summary = np.zeros(_PROGRAM_WIDTH + _LAST_WIDTH, np.float32)
    statements = np.zeros((len(tables.stages), _STATEMENT_WIDTH), np.float32)
    fits = np.zeros(len(spans), bool)
    _featurize_all(
        tables,
        new_state(tables),
        code,
        spans,
        context,
        seen,
        cpu,
        new_sheet(tables),
        summary,
        summary.view(_PROGRAM),
        statements,
        statements.view(_STATEMENT)[:, 0],
        values,
        fits,
    )
    return fits


def _main_stage(tables: Tables) -> int:
    """The one with the most arithmetic."""
    main, most = 0, -1.0
    for stage in range(len(tables.stages)):
        row = tables.stages[stage]
        arithmetic = row.size * (row.flops + 0.01)
        for axis in range(row.spatial, row.axes):
            arithmetic *= tables.extents[row.first_axis + axis]
        if row.computed and arithmetic > most:
            main, most = stage, arithmetic
    return main


def _summarise(
    tables: Tables, state: State, main: int, context: Context, statements: np.ndarray, out: Any
) -> None:
    """Fill in the program's own features."""
    argument_bytes, weight_bytes = 0.0, 0.0
    for stage in range(len(tables.stages)):
        row, statement = tables.stages[stage], statements[stage]
        argument_bytes += row.is_argument * row.size * row.itemsize
        weight_bytes += row.is_weight * row.size * row.itemsize
        if not row.computed:
            continue
        out.statements += 1
        out.work += statement.iterations * row.flops
        out.time += statement.time
        out.compute_time += statement.compute_time
        out.serial_time += 0 if statement.parallel_launches else statement.time
        vectors = statement.iterations * context.task_flops / context.lanes / context.peak_cycles
        out.l2_traffic += statement.l1_traffic * vectors / context.cores
        out.l3_traffic += statement.l2_traffic * vectors / context.cores
        out.code_size += statement.unrolled
        stored = region_elements(tables, state, stage) * row.itemsize
        if state.plans[stage].parent >= 0:
            out.private_scratch += stored / context.l1_bytes
        else:
            out.root_statements += 1
            out.shared_scratch += 0 if row.is_argument else stored / context.l2_bytes
    out.side_time = out.time - statements[main].time
    out.task_cycles = context.peak_cycles / 1000
    out.task_intensity = context.task_flops / argument_bytes
    out.weights_in_l2 = weight_bytes / context.l2_bytes
    out.weight_share = weight_bytes / context.peak_cycles
    out.lanes, out.cores = context.lanes, context.cores


@Compiled
def _featurize_all(
    tables: Tables,
    state: State,
    code: np.ndarray,
    spans: np.ndarray,
    context: Context,
    seen: Footprints,
    cpu: Cpu,
    sheet: Sheet,
    summary_values: np.ndarray,
    summary: np.ndarray,
    statement_values: np.ndarray,
    statements: np.ndarray,
    values: np.ndarray,
    fits: np.ndarray,
) -> None:
    """`summary` and `statements` are the `_values` arrays, with a name for each column."""
    for number in range(len(spans)):
        row, start, end = spans[number, 0], spans[number, 1], spans[number, 2]
        fits[number] = replay(tables, state, code, start, end) and infer_bounds(tables, state)
        if not fits[number]:
            continue
        for column in range(len(summary_values)):
            summary_values[column] = 0
        for stage in range(len(statement_values)):
            for column in range(_STATEMENT_WIDTH):
                statement_values[stage, column] = 0
        on_gpu, chosen = is_for_gpu(state), _main_stage(tables)
        for stage in range(len(tables.stages)):
            if tables.stages[stage].computed:
                describe_statement(tables, state, stage, context, seen, statements[stage])
                if on_gpu:
                    add_global_traffic(tables, state, stage, context, seen, summary[0])
                    continue
                estimate_statement(tables, state, stage, context, seen, cpu, sheet)
                if stage == chosen:
                    describe_layout(tables, state, stage, context, seen, summary[0])
        _summarise(tables, state, chosen, context, statements, summary[0])
        if on_gpu:
            describe_kernel(tables, state, chosen, context, summary[0])
        else:
            cycles = estimate_program(tables, state, chosen, cpu, sheet, summary[0])
            for column in range(_PARTS):
                summary_values[column - _ESTIMATE_WIDTH] /= cycles
        for column in range(1, _LAST_WIDTH + 1):
            values[row, -column] = summary_values[-column]
        for column in range(_PROGRAM_WIDTH):
            values[row, column] = summary_values[column]
        for slot in range(STATEMENT_SLOTS):
            for column in range(_STATEMENT_WIDTH):
                value = statement_values[chosen, column]
                values[row, _PROGRAM_WIDTH + slot * _STATEMENT_WIDTH + column] = value
            statements[chosen].time = 0
            for stage in range(len(tables.stages)):
                if statements[stage].time > statements[chosen].time:
                    chosen = stage
            if statements[chosen].time == 0:
                break

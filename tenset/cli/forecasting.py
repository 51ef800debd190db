"""`tenset estimate-latency` without a log."""

import argparse
from typing import TYPE_CHECKING, Any

from tenset.cli.printing import escaped
from tenset.errors import TensetError
from tenset.program.processors import PROCESSORS
from tenset.report.wording import counted
from tenset.runtime.cores import default_threads

if TYPE_CHECKING:
    from tenset.tuning.forecast import Span

_MEASURED_CORES = 2


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.tasks:
        raise TensetError("--tasks names the tasks of a log; add --log-file, or leave it out")
    from tenset.system.imports import import_quickly

    import_quickly("tvm", "tenset.tuning.forecast", only_compiler=True)
    from tenset.tuning.forecast import forecast

    threads, shapes = arguments.threads or default_threads(), dict(arguments.input_shape)
    found = forecast(
        arguments.network,
        arguments.target,
        threads,
        shapes,
        arguments.batch_size,
        arguments.example_input,
    )
    cpu, rows = found.machine.processor, []
    print(
        f"{escaped(arguments.network)} on {counted(found.machine.cores, 'core')} of "
        f"{found.machine.cpu if found.knows_cpu else cpu.name} at {cpu.gigahertz} GHz, with "
        f"{found.machine.lanes} lanes. Nothing was run."
    )
    if not found.knows_cpu:
        lack = f"The table of CPUs lacks {named}" if (named := found.machine.cpu) else "No -mcpu"
        known = ", ".join(dict.fromkeys(each.name for each in PROCESSORS.values()))
        print(f"{lack}, so {cpu.name} stands in, with the target's vectors. -mcpu knows {known}.")
    if found.sizes:
        print(f"At {escaped(found.sizes)} (for others, give --input-shape or --example-input)")
    print(f"{'calls':>5}{'ms':>10}{'range':>19}  {'bound by':<21}task")
    for task, call, bound in sorted(
        found.tasks, key=lambda row: -row.task.calls * (row.call.seconds if row.call else 0)
    ):
        latency_ms, range_ms = _milliseconds(call) if call else (None, None)
        times = f"{latency_ms:>10.4f}{range_ms[0]:>10.4f}..{range_ms[1]:<7.4f}" if range_ms else "-"
        print(f"{task.calls:5}{times:>29}  {bound:<21}{escaped(task.name)}")
        row = {"name": task.name, "weight": task.calls, "latency_ms": latency_ms}
        rows.append(row | {"matched_by": None, "range_ms": range_ms, "bound": bound or None})
    total_ms, (least, most) = _milliseconds(found.total)
    missing = sum(not row.call for row in found.tasks)
    caveat = f", without {counted(missing, 'task')} that it cannot estimate" * bool(missing)
    digits = 3 if total_ms >= 0.1 else 4
    print(
        f"Estimated total latency: {total_ms:.{digits}f} ms, "
        f"likely {least:.{digits}f} to {most:.{digits}f}{caveat}"
    )
    if found.has_paths:
        print("That is for the branches and turns of loops that those inputs take.")
    if found.left_out:
        print(f"It leaves out the time of {', '.join(found.left_out)}.")
    if found.machine.cores > _MEASURED_CORES:
        print(
            f"The range is from runs on {_MEASURED_CORES} cores; on more, the error may be larger."
        )
    return {
        "estimated_latency_ms": total_ms,
        "range_ms": [least, most],
        "tasks": len(rows),
        "missing_tasks": missing,
        "by_task": rows,
        "skipped": {},
        "target": str(found.target),
        "cpu": cpu.name,
        "threads": found.machine.cores,
    }


def _milliseconds(span: "Span") -> tuple[float, list[float]]:
    return 1e3 * span.seconds, [1e3 * span.least_seconds, 1e3 * span.most_seconds]

"""What a run found: as data, as lines for people, and as a row of TenSet's table of results."""

import json
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from tenset.backend.output import Output
from tenset.errors import TensetError
from tenset.records.quantization import Quantization
from tenset.records.record import first_line
from tenset.records.task_file import simulation_note
from tenset.system.files import check_writable, writing
from tenset.tuning.checked import Checked
from tenset.tuning.options import Options
from tenset.tuning.progress import RESULT, Event, Progress, estimated_seconds
from tenset.tuning.quantizing.lines import arithmetic_line, warning_lines
from tenset.tuning.search_loop import rows_of
from tenset.tuning.strategy import Strategy

_RESULT_COLUMNS = 8
_LIST_CHARACTERS = 200


@dataclass(frozen=True)
class Result:
    """Its fields are the keys of `tenset tune --json`, which docs/tuning.md describes."""

    tasks: int
    tuned_tasks: int
    trials: int
    generic_tasks: list[str]
    loaded_tasks: int
    search_seconds: float
    estimated_latency_ms: float | None
    latency_ms: float | None
    onnxruntime_latency_ms: float | None
    noisy: bool
    max_relative_error: float | None
    reference: str
    unchecked_outputs: list[str]
    threads: int
    log_file: str | None
    output: str | None
    tuner: str | None = None
    graph_tuner: str | None = None
    kernel_log: str | None = None
    graph_log: str | None = None
    tuned_sizes: list[str] = field(default_factory=list)  # the latency is at the first
    checked_sizes: list[str] = field(default_factory=list)
    quantization: Quantization | None = None
    integer_share: float | None = None
    float_nodes: list[str] = field(default_factory=list)
    simulated: bool = False  # the trials' times, and so the estimate
    header: str | None = None
    targets: list[dict[str, Any]] = field(default_factory=list)  # the rest is of this CPU's
    ran_on_gpu: bool = False


def reported(checked: Checked, output: Output | None, strategy: Strategy, threads: int) -> Result:
    chosen, run, options = checked.chosen, checked.run, strategy.options
    searched, log, logged = chosen.searched, strategy.log.path, strategy.log.task_file
    rows = [
        row._replace(latency_seconds=seconds)
        for row, seconds in zip(rows_of(searched.searches), chosen.task_seconds, strict=True)
    ]
    is_fixed = searched.imported.network.is_fixed  # or else the tasks are of several sizes
    estimate = estimated_seconds(rows) + chosen.other_seconds if is_fixed else math.inf
    assert run.comparison
    result = Result(
        tasks=len(rows),
        tuned_tasks=sum(map(math.isfinite, chosen.task_seconds)),
        trials=searched.history.count + searched.new_trials,
        generic_tasks=[each.task.name for each in searched.searches if each.space.is_generic],
        loaded_tasks=searched.loaded_tasks,
        search_seconds=searched.seconds,
        estimated_latency_ms=estimate * 1e3 if math.isfinite(estimate) else None,
        latency_ms=statistics.median(run.samples) * 1e3 if run.samples else None,
        onnxruntime_latency_ms=statistics.median(run.peer_samples) * 1e3
        if run.peer_samples
        else None,
        noisy=bool(run.noise),
        max_relative_error=run.comparison.error,
        reference=run.comparison.reference,
        unchecked_outputs=run.comparison.unchecked,
        threads=threads,
        log_file=str(log) if log else None,
        output=str(output.path) if output else None,
        header=str(output.header) if output and output.header else None,
        tuned_sizes=searched.imported.tuned_sizes,
        checked_sizes=[*checked.sizes],
        quantization=searched.quantization,
        simulated=logged.is_simulated,
        ran_on_gpu=options.is_for_gpu and bool(run.samples),
    )
    if searched.arithmetic:
        result = replace(result, **asdict(searched.arithmetic))
    result = strategy.amended(result)
    if options.result_file and run.samples:
        _append_row(options.result_file, options, list(run.samples))
    summary = (
        f"Tasks tuned: {result.tuned_tasks} of {result.tasks}, trials: {result.trials}, "
        f"search: {result.search_seconds:.0f} s"
    )
    strategy.progress.send(Event(summary, RESULT, _rows=rows, _is_simulated=result.simulated))
    if result.simulated:
        strategy.progress.say(simulation_note(logged.cores))
    _tell(result, checked, options, strategy.progress)
    return result


def _tell(result: Result, checked: Checked, options: Options, progress: Progress) -> None:
    say, run = progress.say, checked.run
    for name in result.generic_tasks:
        say(f"No sketch rule fits {name}; it is only made parallel and vectorized")
    if result.tuned_tasks < result.tasks:
        is_limited = bool(options.time_budget) and result.trials < options.trials
        say(
            "The cost model alone chose the programs of the tasks that are not tuned"
            + "; --time-budget left no time to measure them" * is_limited
        )
    if result.estimated_latency_ms is not None:
        say(
            f"Estimated latency: {result.estimated_latency_ms:.3f} ms"
            + ", simulated" * result.simulated
        )
    ours, theirs = result.latency_ms, result.onnxruntime_latency_ms
    at = f" at {result.tuned_sizes[0]}" if result.tuned_sizes else ""
    if not run.place:
        say("Nothing was compared or timed, for lack of inputs; give some with --example-input")
    elif ours and theirs:
        say(
            f"Measured latency: {ours:.3f} ms{at} on {run.place}; "
            f"{'SLOWER' if ours > theirs else 'faster'} than ONNX Runtime "
            + "on the CPU " * result.ran_on_gpu
            + f"({ours / theirs:.2f} times its {theirs:.3f} ms)"
        )
    elif ours:
        say(f"Measured latency: {ours:.3f} ms{at} on {run.place}")
    elif run.untimed:
        say(
            f"It ran on no GPU, so nothing was timed: {run.untimed}. "
            f"What was checked is {run.place}"
        )
    else:
        say(
            "This CPU cannot run the target's code, so nothing was timed. "
            f"What was checked is {run.place}"
        )
    if run.noise:
        say(run.noise)
    if run.place:
        _tell_checks(checked, say)
    if arithmetic := checked.chosen.searched.arithmetic:
        say(arithmetic_line(arithmetic))
    for line in warning_lines(result.quantization) if result.quantization else ():
        say(line)
    if options.output and options.output.suffix == ".so" and not result.header:
        say(
            f"{options.output.with_suffix('.h')}: tenset did not write it, so it stays as it is; "
            "for the C header, move it or give the library another name"
        )
    written = {
        "Kernel log:": result.kernel_log,
        "Graph log:": result.graph_log,
        "Quantized model:": result.quantization.file if result.quantization else None,
        "C header:": result.header,
        "Wrote": result.output,
    }
    for words, path in written.items():
        if path:
            say(f"{words} {path}")
    if (overrun := time.monotonic() - options.deadline) > 1:
        say(f"Building and checking took {overrun:.0f} s more than --time-budget")


def _tell_checks(checked: Checked, say: Callable[[str], None]) -> None:
    found = checked.run.comparison
    assert found
    if checked.sizes:
        say(f"Checked at {_listed(checked.sizes)}")
    if checked.left_out:
        say(f"Too large to check in the time or the memory: {_listed(checked.left_out)}")
    if checked.refused:
        say(
            f"The library refuses {_listed(checked.refused)}, which ONNX Runtime takes; "
            "docs/onnx.md lists the guards that are stricter"
        )
    if found.excuse:
        say(found.excuse)
    if found.error is not None:
        outputs = "The other outputs" if found.unchecked else "Outputs"
        closely = f"within {found.error:.1e} of the largest value" if found.error else "exactly"
        say(f"{outputs} match {found.reference}{',' * (',' in found.reference)} {closely}")
    if found.unchecked:
        say(found.gap)


def _listed(sizes: Sequence[str]) -> str:
    """In about two lines; --json has them all."""
    shown = max(sum(end <= _LIST_CHARACTERS for end in accumulate(len(x) + 2 for x in sizes)), 1)
    return "; ".join(sizes[:shown]) + f"; and {len(sizes) - shown} more" * (shown < len(sizes))


def check_result_file(path: Path) -> None:
    if path.is_char_device():
        return
    check_writable(path)
    if (line := first_line(path)) and line.count(b"\t") != _RESULT_COLUMNS - 1:
        raise TensetError(f"{path}: exists, and is no table of results; name another --result-file")


def _append_row(path: Path, options: Options, samples: list[float]) -> None:
    name = f"{' '.join(options.name.split())}.B{options.stated_batch_size}"
    costs = json.dumps({"costs": [round(sample, 7) for sample in samples[:100]]})
    kinds = ("cuda", "gpu") if options.is_for_gpu else ("llvm", "cpu")
    row = *kinds, "network", name, "ours", "default", costs, f"{time.time():.0f}"
    with writing(path), path.open("a", encoding="utf-8", errors="surrogateescape") as file:
        print(*row, sep="\t", file=file)

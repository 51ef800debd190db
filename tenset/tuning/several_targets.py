"""`--targets`: a run for each, and one library of them all."""

import platform
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tenset.backend.executable import Executable
from tenset.backend.export import check_exportable
from tenset.backend.targets import (
    architecture_of,
    missing_features,
    preference,
    required_features,
    resolve_target,
    with_dot_products,
)
from tenset.errors import TensetError
from tenset.program.target import Target
from tenset.runtime.cores import default_threads
from tenset.tuning.imported import is_quantized
from tenset.tuning.options import Options
from tenset.tuning.progress import Progress
from tenset.tuning.quantizing.phase import quantize_phase
from tenset.tuning.result import Result
from tenset.tuning.run_log import newest_log
from tenset.tuning.strategy import Strategy
from tenset.tuning.tune import tune

_OWN_KEYS = "tuned_tasks", "trials", "latency_ms", "max_relative_error", "log_file"


class _Wanted(NamedTuple):
    name: str  # as it was typed
    text: str  # as --target takes it
    target: Target
    log: Path

    @property
    def runs_here(self) -> bool:
        return not missing_features(self.target)


def tune_targets(
    options: Options, strategy_of: Callable[[Options], Strategy], progress: Progress
) -> Result:
    """The target that this CPU would choose comes last, so its run checks the whole library."""
    has_dots = bool(options.quantize) or is_quantized(options)
    wanted = _distinct([_wanted(name, options, has_dots) for name in options.targets], progress)
    wanted = sorted(wanted, key=lambda each: (not each.runs_here, preference(each.target)))[::-1]
    logs = [newest_log(each.log, needs_trials=True) for each in wanted]
    if options.eval_only and not any(logs):
        raise TensetError(
            f"{wanted[-1].log}: no such log with trials in it, and none for another target; "
            "tune first, or give the same --log-file as then, to which each target adds its name"
        )
    if options.output:
        check_exportable(options.output, wanted[0].target)
    quantization = None
    if options.quantize:
        threads = options.threads or default_threads()
        options, quantization = quantize_phase(options, threads, progress, logs[-1])
    builds: list[Executable] = []
    rows = []
    for at, (each, log) in enumerate(zip(wanted, logs, strict=True)):
        progress.say(f"Target {each.name}, {at + 1} of {len(wanted)}")
        own = _options_for(each, options, log, wanted[at:])
        if not each.runs_here and options.trials:
            progress.note(
                f"This CPU lacks {', '.join(missing_features(each.target))}, so it measures nothing"
            )
        result, build = tune(strategy_of(own), builds, quantization)
        builds.append(build)
        rows.append({"target": each.name, **{key: getattr(result, key) for key in _OWN_KEYS}})
    return replace(result, targets=sorted(rows, key=lambda x: options.targets.index(x["target"])))


def _wanted(name: str, options: Options, has_dots: bool) -> _Wanted:
    is_cpu = re.fullmatch(r"[\w.-]+", name) and name not in ("llvm", "native", "cuda")
    try:
        target = resolve_target(text := f"llvm -mcpu={name}" if is_cpu else name)
    except TensetError as error:
        if " " in name:
            raise
        raise TensetError(
            f"--targets: {name!r} is no {platform.machine()} CPU that LLVM knows; give names such "
            "as x86-64-v3 (AVX2) and x86-64-v4 (AVX-512), or whole targets, with spaces between"
        ) from error
    if has_dots:
        target = with_dot_products(target)
    words = "-".join(re.findall(r"[A-Za-z0-9_]+", re.sub(r"^llvm\b| -\w+=", " ", name))) or "llvm"
    return _Wanted(name, text, target, options.log.with_stem(f"{options.log.stem}-{words}"))


def _distinct(wanted: Sequence[_Wanted], progress: Progress) -> list[_Wanted]:
    """A library tells CPUs apart by their instruction sets alone."""
    if len(architectures := {architecture_of(each.target) for each in wanted}) > 1:
        raise TensetError(
            f"--targets names {' and '.join(sorted(architectures))}, and a library has one "
            f"architecture; make one for {platform.machine()}, and another for the rest"
        )
    kept: dict[frozenset[str], _Wanted] = {}
    for each in wanted:
        first = kept.setdefault(frozenset(required_features(each.target)), each)
        if first.name != each.name:
            progress.say(
                f"{each.name} needs the same instructions as {first.name}, and gets its code"
            )
    return [*kept.values()]


def _options_for(
    wanted: _Wanted, options: Options, log: Path | None, left: Sequence[_Wanted]
) -> Options:
    """`left` are those that have had no run yet, and `log` is this one's newest with trials."""
    own = replace(options, targets=(), target=wanted.text, log_file=wanted.log)
    if left[1:]:
        own = replace(own, output=None, result_file=None)
    if wanted.runs_here and not options.eval_only:
        if not options.time_budget:
            return own
        now = time.monotonic()
        return replace(own, started=now, time_budget=max(options.deadline - now, 1e-3) / len(left))
    # A log that another machine measured serves too.
    replays = bool(log) and (options.eval_only or options.continue_tuning)
    return replace(
        own,
        started=time.monotonic(),
        n_trials=0,
        time_budget=None,
        load_log=(),
        continue_tuning=False,
        eval_only=replays,
        n_lines=options.n_lines if replays else None,
        graph_tuner=options.graph_tuner if replays or options.tuner else None,
    )

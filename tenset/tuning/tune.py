"""Tune a network from start to end: import, search, choose, check, export and time."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tenset.backend.export import check_exportable
from tenset.backend.targets import host_target, missing_features
from tenset.errors import TensetError
from tenset.learning.models.cost_model import CostModel
from tenset.measure.measurer import Measurer
from tenset.measure.mismatch import check_import
from tenset.measure.peak import Peak
from tenset.measure.remote.servers import Servers
from tenset.measure.threads import configure_threads
from tenset.program.machine import Machine, machine_of
from tenset.program.operators.blocked import is_relaid
from tenset.program.target import Target
from tenset.records.autotvm import target_text
from tenset.records.tuning_log import (
    TaskFile,
    Trial,
    append_trials,
    append_winners,
    write_task_file,
)
from tenset.search.templates.built_in import template_for
from tenset.search.templates.table import TUNERS
from tenset.tuning.finish import Finished, finish_foreign, finish_here, finish_on_server
from tenset.tuning.history import (
    History,
    check_appendable,
    locked,
    newest_log,
    read_history,
    start_log,
)
from tenset.tuning.imported import Imported, Shapes, imported_network, usable_tasks
from tenset.tuning.kernel_log import append_configs, kernel_log_of, recall_configs
from tenset.tuning.layouts import Layouts, choose_layouts
from tenset.tuning.loaded import LoadedLogs
from tenset.tuning.progress import Progress, TaskRow
from tenset.tuning.search_loop import Budget, Learning, SearchLoop, rows_of
from tenset.tuning.task_search import TaskSearch
from tenset.tuning.template_search import TemplateSearch
from tenset.tuning.winners import (
    finalists,
    latency_of,
    line_up_count,
    race,
    rebuilt_for,
    retimed_alone,
    try_mixes,
)

_PEAK_EVERY_SECONDS = 4
_GRAPH_TASK_SECONDS = 0.5  # of a time budget, kept for the graph tuner


@dataclass(frozen=True)
class Options:
    network: str  # a built-in network, or an ONNX file
    batch_size: int | None
    input_shapes: Shapes
    example_input: Path | None
    target: Target
    threads: int
    seed: int
    budget: Budget  # its deadline is for the whole run
    learning: Learning
    tries_mixes: bool
    tuner: str | None  # of templates; None searches sketches alone
    graph_tuner: str | None
    build_timeout: float
    run_timeout: float
    log: Path  # the first of the numbered names
    loaded_logs: Sequence[Path]  # to start from
    n_lines: int | None
    eval_only: bool
    resumes: bool
    output: Path | None
    servers: Servers | None  # that time in place of this machine


@dataclass(frozen=True)
class Outcome:
    rows: list[TaskRow]
    trials: int  # in the log
    generic_tasks: list[str]  # those that no sketch rule fits
    loaded_tasks: int  # for which the loaded logs had a program
    search_seconds: float
    finished: Finished
    log: Path | None
    layouts: Layouts


def tune(options: Options, model: CostModel, progress: Progress) -> Outcome:
    measures = bool(options.budget.trials) and not options.eval_only
    is_foreign = _check_before_work(options, measures)
    host = host_target() if is_foreign else options.target
    log = (
        newest_log(options.log, options.eval_only) if options.eval_only or options.resumes else None
    )
    loaded = LoadedLogs(options.loaded_logs) if options.loaded_logs else None
    servers, timeouts = options.servers, (options.build_timeout, options.run_timeout)
    if not servers:
        configure_threads(options.threads)
    with ExitStack() as held:
        if log and measures:
            held.enter_context(locked(log))
        shapes = options.batch_size, options.input_shapes
        imported = held.enter_context(
            imported_network(options.network, *shapes, options.threads, progress.note)
        )
        history = _history(options, log, imported, progress)
        imported = replace(imported, tasks=history.task_file.tasks[: len(imported.tasks)])
        # The workers start while the import is checked, unless both would take too much memory.
        if imported.source.is_large:
            _check_import(options, imported, progress)
        measurer = held.enter_context(Measurer(host, options.threads, *timeouts, servers))
        measurer.activations = imported.activations
        if not imported.source.is_large:
            _check_import(options, imported, progress)
        machine = machine_of(options.target, options.threads)
        searches = _searches(options, imported, history, log, machine, model)
        loaded_tasks = _start_from(loaded, searches, machine, progress) if loaded else 0
        start, task_file, new_trials = time.monotonic(), history.task_file, 0
        deadline = options.budget.deadline
        if measures:
            if not log:
                held.enter_context(locked(log := start_log(options.log, task_file)))
            progress.note(f"Logging trials to {log}")
            deadline -= _finishing_seconds(imported)
            graph_seconds = _GRAPH_TASK_SECONDS * len(searches) if options.graph_tuner else 0
            new_trials = SearchLoop(
                searches,
                measurer,
                replace(options.budget, deadline=deadline - graph_seconds),
                imported.weight_bytes,
                options.learning,
                _log_keeper(log, history, searches, Peak(measurer)),
                progress,
                history.count,
            ).run(options.seed)
        search_seconds, has_new_trials = time.monotonic() - start, bool(new_trials)
        imported.source.check_unchanged()
        choices = finalists(searches, measurer, None if has_new_trials else history.best)
        # A rival in other layouts would need other transforms, so it cannot race.
        has_layouts = bool(options.graph_tuner) or any(
            is_relaid(each.compiled.graph) for rivals in choices for each in rivals
        )
        can_race = not (has_layouts or servers) and line_up_count(imported, choices) > 1
        if has_new_trials and not can_race:
            choices = retimed_alone(imported, choices, measurer)
        winners = [rivals[0] for rivals in choices]
        if log and has_new_trials:
            if can_race:
                measurer.close()  # a race needs its memory
                winners = race(imported, choices, host)
            if options.tries_mixes and not has_layouts:
                winners = try_mixes(
                    imported, choices, winners, host, options.seed, deadline, progress
                )
            append_winners(log, task_file, [winner.trial for winner in winners if winner.trial])
        layouts = Layouts([latency_of(winner) for winner in winners])
        if has_layouts:
            target = target_text(task_file.target, task_file.cores)
            imported, winners, layouts = choose_layouts(
                imported,
                searches,
                winners,
                options.graph_tuner,
                measurer,
                log,
                target,
                deadline,
                progress,
            )
        foreign = (
            rebuilt_for(options.target, imported.tasks, winners, measurer) if is_foreign else []
        )
        measurer.close()
        kernels, threads, output = (
            [each.compiled for each in winners],
            options.threads,
            options.output,
        )
        if servers:
            finished = finish_on_server(imported, kernels, servers, threads, output)
        elif is_foreign:
            both = {host: kernels, options.target: foreign}
            finished = finish_foreign(imported, both, threads, output, progress)
        else:
            finished = finish_here(imported, kernels, host, threads, output)
    rows = [
        row._replace(latency_seconds=seconds)
        for row, seconds in zip(rows_of(searches), layouts.task_seconds, strict=True)
    ]
    generic = [each.task.name for each in searches if each.space.is_generic]
    trials = history.count + new_trials
    return Outcome(rows, trials, generic, loaded_tasks, search_seconds, finished, log, layouts)


def _check_import(options: Options, imported: Imported, progress: Progress) -> None:
    network, check = imported.network, imported.check
    check.use_example(network.inputs, options.example_input, options.seed, network.index_limits)
    if imported.source.is_large:
        check.close_peer()
    error, reference, _ = check_import(imported.check, imported.network)
    progress.note(
        f"{imported.source.name}: {len(imported.tasks)} tasks"
        + (f"; the import is within {error:.1e} of {reference}" if error is not None else "")
    )


def _searches(
    options: Options,
    imported: Imported,
    history: History,
    log: Path | None,
    machine: Machine,
    model: CostModel,
) -> list[TaskSearch]:
    searches: list[TaskSearch] = []
    for position, task in enumerate(usable_tasks(imported.network, imported.tasks)):
        trials = [
            each for each in history.trials[position] if each.program.variant in task.variants
        ]
        search = TaskSearch(position, task, machine, model, options.seed, trials)
        if (options.tuner or options.graph_tuner) and (template := template_for(task, machine)):
            seed = options.seed * len(imported.tasks) + position
            tuner = TUNERS[options.tuner or "random"](template.space, seed)
            search = TemplateSearch(search, template, tuner)
        searches.append(search)
    if log:
        recall_configs(log, searches, history.digests)
    return searches


def _check_before_work(options: Options, measures: bool) -> bool:
    """Returns whether the target is one that this host cannot run."""
    missing = [] if options.servers else missing_features(options.target)
    if missing and measures:
        raise TensetError(
            f"this CPU lacks {', '.join(missing)}, so it cannot time programs for that --target; "
            "name such a machine with --rpc-tracker, "
            "or add --n-trials 0 to compile without measuring"
        )
    if options.output:
        check_exportable(options.output, options.target)
    if measures:
        check_appendable(options.log)
    if options.eval_only and not newest_log(options.log, needs_trials=True):
        raise TensetError(
            f"{options.log}: no such log with trials in it; tune first, or name one with --log-file"
        )
    return bool(missing)


def _history(options: Options, log: Path | None, imported: Imported, progress: Progress) -> History:
    batch_size = next((port.shape[0] for port in imported.network.inputs if port.shape), 1)
    fresh = TaskFile(
        imported.source.name, options.target, options.threads, imported.tasks, batch_size
    )
    if log is None or not log.stat().st_size:
        if options.resumes:
            progress.note(f"There are no trials to continue from in {options.log}; starting afresh")
        if log:  # a run was killed as it began
            write_task_file(log, fresh)
        return History.empty(fresh)
    history = read_history(log, options.n_lines, imported.tasks)
    logged = history.task_file
    if (logged.target, logged.cores) != (options.target, options.threads):
        difference = f'{log}: was measured for "{logged.target}" on {logged.cores} threads'
        if not options.eval_only:
            raise TensetError(f"{difference}; give the same --target and --threads, or tune afresh")
        progress.note(f"{difference}; its programs may not be the best here")
    progress.note(
        f"Read {history.count} trials from {log}"
        + "; it is an earlier release's, so its schedules go to today's tasks"
        * history.is_inherited
    )
    if options.resumes and not options.tuner and kernel_log_of(log).exists():
        progress.note(
            f"{log}: was tuned with templates, but this run searches sketches; "
            "give --tuner and --graph-tuner again to go on as before"
        )
    return history


def _start_from(
    loaded: LoadedLogs, searches: Sequence[TaskSearch], machine: Machine, progress: Progress
) -> int:
    count = 0
    for search in searches:
        search.start_from(programs := loaded.programs_for(search.task, machine))
        count += (
            isinstance(search, TemplateSearch)
            and search.seed_from(loaded.configs_for(search.template))
        ) or bool(programs)
    if loaded.has_configs and not any(isinstance(each, TemplateSearch) for each in searches):
        progress.note("AutoTVM's configs seed only templates; add --tuner xgb to use them")
    progress.note(
        f"--load-log has programs that fit {count} of {len(searches)} tasks"
        + f"; damaged lines skipped: {loaded.skipped_lines}" * bool(loaded.skipped_lines)
    )
    return count


def _log_keeper(
    log: Path, history: History, searches: Sequence[TaskSearch], peak: Peak
) -> Callable[[list[Trial]], None]:
    """Appends each batch. The task file gets new tasks, and the variants that templates add, before
    any record names them; and the highest peak seen, since the host's speed drifts."""
    task_file, is_stale = history.task_file, history.is_inherited
    gauged, target = -math.inf, target_text(task_file.target, task_file.cores)

    def keep(trials: list[Trial]) -> None:
        nonlocal task_file, gauged, is_stale
        tasks = list(task_file.tasks)
        if is_stale or any(
            each.program.variant not in tasks[each.task].variants for each in trials
        ):
            for at, search in enumerate(searches):
                tasks[at] = replace(
                    tasks[at], variants={**tasks[at].variants, **search.task.variants}
                )
            task_file, is_stale = replace(task_file, tasks=tuple(tasks)), False
            write_task_file(log, task_file)
        append_configs(log, searches, trials, target)
        append_trials(log, task_file, trials)
        if time.monotonic() > gauged + _PEAK_EVERY_SECONDS:
            gflops, gauged = round(peak.gflops(), 1), time.monotonic()
            if gflops > task_file.peak_gflops:
                task_file = replace(task_file, peak_gflops=gflops)
                write_task_file(log, task_file)

    return keep


def _finishing_seconds(imported: Imported) -> float:
    """A generous guess at the race, packing and exporting the weights, and the last timing."""
    run_seconds = imported.check.peer_seconds
    return (
        10 + 40 * run_seconds + min(imported.weight_bytes / 40e6, 5 + imported.weight_bytes / 100e6)
    )

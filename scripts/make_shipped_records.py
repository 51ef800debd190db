#!/usr/bin/env python3
"""Measure one machine's share of the records that ship in the package. It resumes if stopped.

For LOG `avx2.json` it writes `avx2-1.json` and `avx2-2.json`, with the same programs on one thread
and on two. docs/dataset-card.md says how they then go into tenset/shipped/.
"""

import argparse
import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from interleaved_times import interleaved_seconds
from training_tasks import float_tasks, quantized_tasks, training_tasks

from tenset.backend.compiled import CompiledKernel
from tenset.backend.targets import resolve_target, with_dot_products
from tenset.learning.models.cost_model import CostModel
from tenset.learning.models.table import load_model, new_model, shipped_model_path
from tenset.measure.device import DeviceOptions, Measurement, Timer
from tenset.measure.devices.cpu import Cpu
from tenset.program.machine import Machine, machine_of
from tenset.program.target import Target
from tenset.program.task import Program, Task
from tenset.records.task_file import TaskFile, read_task_file
from tenset.records.tuning_log import Trial, append_trials, read_tuning_log
from tenset.tuning.run_log import start_log
from tenset.tuning.task_search import TaskSearch

_THREADS = (2, 1)
_LEARNT, _ANALYTICAL, _PROGRAMS = 28, 12, 60  # of a task; the rest are random
_REPEATS, _LEAST_RECORDS = 8, 48  # make-dataset drops a task with fewer
TURN_SECONDS, TIMEOUT = 0.0003, 20
NETWORK_WEIGHT_BYTES = 100 << 20  # more than a cache holds


def programs_of(task: Task, machine: Machine, model: CostModel, seed: int) -> list[Program]:
    learnt, analytical = (
        TaskSearch(0, task, machine, x, seed) for x in (model, new_model("analytical"))
    )
    candidates = [
        *learnt.space.presumed(),
        *learnt.evolution.propose(_LEARNT, effort=0.4),
        *analytical.evolution.propose(_ANALYTICAL, effort=0.6),
        *analytical.sample(2 * _PROGRAMS),
    ]
    return [*dict.fromkeys(each.program for each in candidates)][:_PROGRAMS]


def checked(task: Task, programs: Sequence[Program], device: Cpu) -> list[Measurement]:
    """Those without an error are then loaded. A crash unloads all, so the rest go round again."""
    results = device.build([task.paired(each) for each in programs])
    while True:
        before, results = results, device.run(task.graph, results, 0, rounds=0)
        if [each.error for each in before] == [each.error for each in results]:
            return results


def batch_of(
    seed: int, task: Task, programs: Sequence[Program], device: Cpu
) -> list[tuple[Program, Measurement]]:
    """Some programs are in it twice, which shows the noise."""
    batch = [*zip(programs, checked(task, programs, device), strict=True)]
    again = itertools.cycle(random.Random(seed).sample(batch, len(batch)))
    return [*batch, *itertools.islice(again, max(_REPEATS, _LEAST_RECORDS - len(batch)))]


def timed(kernels: Sequence[CompiledKernel], threads: int, seed: int, timer: Timer) -> list[float]:
    def turn(number: int) -> list[float]:
        symbol = kernels[number].kernel.symbol
        return timer.call(TIMEOUT, "time_runs", symbol, TURN_SECONDS, NETWORK_WEIGHT_BYTES)

    timer.call(TIMEOUT, "configure_threads", threads)
    return interleaved_seconds(len(kernels), turn, seed) if kernels else []


def measure(
    position: int, programs: Sequence[Program], logs: dict[Path, TaskFile], device: Cpu
) -> None:
    """In one batch for each log."""
    batch = batch_of(position, next(iter(logs.values())).tasks[position], programs, device)
    kernels = [result.compiled for _, result in batch if result.compiled]
    for log, task_file in logs.items():
        seconds = iter(device.timers.use(partial(timed, kernels, task_file.cores, position)))
        trials = [
            Trial(
                position,
                program,
                (float(f"{next(seconds):.4g}"),) if result.compiled else (),
                int(result.error),
                round(result.seconds, 2),
                round(time.time()),
            )
            for program, result in batch
        ]
        append_trials(log, task_file, trials)


def chosen_target(arguments: argparse.Namespace) -> Target:
    target = resolve_target(arguments.quantized_for or arguments.target)
    return with_dot_products(target) if arguments.quantized_for else target


def chosen_tasks(arguments: argparse.Namespace, target: Target) -> tuple[Task, ...]:
    seed = arguments.seed
    sources = quantized_tasks(seed, target) if arguments.quantized_for else float_tasks(seed)
    tuned = (read_task_file(path).tasks for path in arguments.task_files)
    return training_tasks(itertools.chain(sources, tuned), seed, arguments.tasks_of_a_network)


def collect(arguments: argparse.Namespace) -> None:
    seed, target = arguments.seed, chosen_target(arguments)
    paths = {x: arguments.log.with_stem(f"{arguments.log.stem}-{x}") for x in _THREADS}
    if not all(path.exists() for path in paths.values()):
        tasks = chosen_tasks(arguments, target)
        task_file = TaskFile("training tasks", target, 1, tasks, joins=True)
        for threads, path in paths.items():
            if not path.exists():
                start_log(path, replace(task_file, cores=threads))
    histories = {path: read_tuning_log(path) for path in paths.values()}
    done = {path: {trial.task for trial in each.trials} for path, each in histories.items()}
    tasks, model = histories[paths[1]].task_file.tasks, load_model(arguments.model)
    with Cpu(DeviceOptions(target, max(_THREADS), TIMEOUT, TIMEOUT)) as device:
        for position, task in enumerate(tasks):
            if logs := {x: histories[x].task_file for x in done if position not in done[x]}:
                start = time.monotonic()
                programs = programs_of(task, machine_of(target, max(_THREADS)), model, seed)
                if programs:
                    measure(position, programs, logs, device)
                seconds = time.monotonic() - start
                print(f"{position + 1} of {len(tasks)}, {seconds:.1f} s: {task.name}", flush=True)


def add_task_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seed", type=int, default=0, help="also chooses the networks' sizes")
    add("--tasks-of-a-network", type=int, default=10, help="at most")
    add("--target", help="default: this CPU")
    add("--quantized-for", metavar="TARGET", help="quantized networks instead")
    add("--task-files", type=Path, nargs="+", default=[], help="of other models that were tuned")
    add("--model", type=Path, default=shipped_model_path(), help="that picks half of the programs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    add_task_arguments(parser)
    collect(parser.parse_args())

#!/usr/bin/env python3
"""Measure one machine's share of the records that ship in the package. It resumes LOG if stopped.

The tasks come from built-in networks at unusual sizes. None is a task of the networks by which
the cost model is judged, and none has the kind and sizes of one. docs/collecting.md says how the
records and their model then go into tenset/shipped/.
"""

import argparse
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import quantized_networks

from tenset.backend.targets import dots_of, host_target, resolve_target, with_dot_products
from tenset.frontend.importer import import_network
from tenset.learning.models.table import new_model
from tenset.measure.device import DeviceOptions
from tenset.measure.devices.cpu import Cpu
from tenset.program.machine import machine_of
from tenset.program.operators.contraction import contraction_of
from tenset.program.operators.recognise import signature
from tenset.program.target import Target
from tenset.program.task import Task
from tenset.records.task_file import TaskFile
from tenset.records.tuning_log import append_trials, read_tuning_log
from tenset.runtime.cores import default_threads
from tenset.tuning.imported import built_in_tasks, tasks_of
from tenset.tuning.run_log import start_log
from tenset.tuning.task_search import TaskSearch, examples_of

_SOURCES = (
    ("resnet_18", (1, 3, 192, 192)),
    ("resnet_18", (2, 3, 104, 136)),
    ("wide_resnet_50", (1, 3, 144, 144)),
    ("resnext_50", (1, 3, 200, 200)),
    ("resnext_50", (1, 3, 160, 160)),
    ("mobilenet_v3", (1, 3, 192, 192)),
    ("mobilenet_v3", (1, 3, 288, 288)),
    ("inception_v3", (1, 3, 267, 267)),
    ("densenet_121", (1, 3, 208, 208)),
    ("vgg_16", (1, 3, 88, 88)),
    ("resnet3d_18", (1, 3, 28, 28, 8)),
    ("dcgan", (1, 3, 48, 48)),
    ("bert_tiny", (1, 96)),
    ("bert_tiny", (1, 181)),
    ("bert_tiny", (2, 23)),
    ("bert_medium", (1, 72)),
)
_HELD_OUT = (
    *(("resnet_50", (1, 3, size, size)) for size in (224, 240, 256)),
    ("mobilenet_v2", (1, 3, 224, 224)),
    ("bert_base", (1, 128)),
)
_GROWTH = 16  # pixels or tokens for each step of the seed, so that machines differ in their tasks
_MAX_FLOPS, _MAX_ELEMENTS = 7e8, 6e6  # of one task; larger ones take long and teach the same
_RECORDS_OF_A_TASK, _RANDOM_RECORDS = 48, 16
_NETWORK_WEIGHT_BYTES = 100 << 20  # more than a cache holds


def grown(shape: tuple[int, ...], seed: int) -> tuple[int, ...]:
    sizes = (1,) if len(shape) == 2 else (2, 3)
    return tuple(size + _GROWTH * seed * (axis in sizes) for axis, size in enumerate(shape))


def float_tasks(seed: int) -> Iterator[Sequence[Task]]:
    return (built_in_tasks(name, grown(shape, seed)) for name, shape in _SOURCES)


def quantized_tasks(seed: int, target: Target) -> Iterator[Sequence[Task]]:
    """Their products, attention too. A single token stays one, whatever the seed."""
    for name, shape, mode in quantized_networks.SOURCES:
        model = quantized_networks.quantized(name, grown(shape, seed * (shape[1] > 1)), mode)
        tasks = tasks_of(import_network(model, name, dots=dots_of(target), joins=False))
        yield [task for task in tasks if contraction_of(task.graph.main_stage)]


def training_tasks(
    sources: Iterable[Sequence[Task]], seed: int, tasks_of_a_network: int
) -> tuple[Task, ...]:
    """From each source, one task of each kind in turn, so that rare kinds are not crowded out."""
    generator = random.Random(seed)
    held_out = {signature(task.graph) for source in _HELD_OUT for task in built_in_tasks(*source)}
    chosen: dict[str, Task] = {}
    for tasks in sources:
        kinds: dict[str, list[Task]] = {}
        for task in sorted(tasks, key=lambda _: generator.random()):
            if (
                held_out.isdisjoint([own := signature(task.graph), own[:-1]])  # in any type
                and task.graph.flops <= _MAX_FLOPS
                and max(stage.size for stage in task.graph.stages) <= _MAX_ELEMENTS
            ):
                kinds.setdefault(re.sub(r" \S+( \+.*)?$", "", task.name), []).append(task)
        in_turn = filter(None, itertools.chain(*itertools.zip_longest(*kinds.values())))
        chosen |= {
            task.graph.digest: task for task in itertools.islice(in_turn, tasks_of_a_network)
        }
    return tuple(generator.sample(list(chosen.values()), len(chosen)))


def collect(log: Path, seed: int, tasks_of_a_network: int, quantized_for: str | None) -> None:
    """Resumes `log`. A task's programs are timed in one batch, so that drift moves them together.

    A third are random. The rest are the favourites of a model of the tasks before. A task with
    fewer programs than records has some measured again.
    """
    target, threads = host_target(), default_threads()
    if quantized_for:
        target = with_dot_products(resolve_target(quantized_for))
    if not log.exists():
        sources = quantized_tasks(seed, target) if quantized_for else float_tasks(seed)
        tasks = training_tasks(sources, seed, tasks_of_a_network)
        start_log(log, TaskFile("training tasks", target, threads, tasks))
    history, model = read_tuning_log(log), new_model("xgb", seed)
    searches = [
        TaskSearch(
            position,
            task,
            machine_of(target, threads),
            model,
            seed,
            [trial for trial in history.trials if trial.task == position],
        )
        for position, task in enumerate(history.task_file.tasks)
    ]
    learnt = 4
    with Cpu(DeviceOptions(target, threads, build_timeout=20, run_timeout=10)) as device:
        for done, search in enumerate(searches):
            if not search.trials:
                if done > 1.25 * learnt:
                    model.fit(examples_of(searches[:done]))
                    learnt = done
                candidates = search.evolution.propose(
                    _RECORDS_OF_A_TASK - _RANDOM_RECORDS, effort=0.5
                )
                candidates += search.sample(2 * _RECORDS_OF_A_TASK)
                results = search.measure(
                    candidates[:_RECORDS_OF_A_TASK], device, _NETWORK_WEIGHT_BYTES
                )
                append_trials(log, history.task_file, [trial for trial, _ in results])
            print(f"{done + 1} of {len(searches)} tasks", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks-of-a-network", type=int, default=22, help="at most")
    parser.add_argument("--quantized-for", metavar="TARGET", help="quantized products instead")
    collect(**vars(parser.parse_args()))

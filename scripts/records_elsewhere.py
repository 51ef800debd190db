#!/usr/bin/env python3
"""Make shipped records on a machine where nothing can be installed. Each step resumes if stopped.

records_elsewhere.py pack FOLDER --threads 16 --target TARGET    here: choose, build and check
FOLDER/time_batches.py --threads 16 4                            there
records_elsewhere.py logs FOLDER NAME.json --model MODEL         here: NAME-16.json, NAME-4.json
"""

import argparse
import json
import lzma
import platform
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from make_shipped_records import (
    NETWORK_WEIGHT_BYTES,
    TIMEOUT,
    TURN_SECONDS,
    add_task_arguments,
    batch_of,
    chosen_target,
    chosen_tasks,
    programs_of,
)

from tenset.backend.compiled import CompiledKernel
from tenset.backend.linker import linked
from tenset.backend.storage import aligned
from tenset.learning.models.cost_model import CostModel
from tenset.learning.models.table import load_model
from tenset.measure.device import DeviceOptions
from tenset.measure.devices.cpu import Cpu
from tenset.measure.example import Example
from tenset.measure.threads import CONTEXT_FUNCTIONS, POOL_SOURCES
from tenset.measure.timer import MAX_RUNS, POOL_BYTE, is_pooled
from tenset.program.graph import ComputeGraph
from tenset.program.machine import machine_of
from tenset.program.task import Program
from tenset.records.task_file import TaskFile, read_task_file, task_file_of, write_task_file
from tenset.records.tuning_log import Trial, append_trials, read_tuning_log
from tenset.system.files import replacing, temporary_folder
from tenset.tuning.run_log import start_log

_SENT_VALUES = 251  # of an input, which then repeat
_TASKS = "batches.json"  # the task file has a log's name


def start_folder(folder: Path, task_file: TaskFile) -> None:
    (folder / "batches").mkdir(parents=True, exist_ok=True)
    for name in ("time_batches.py", "interleaved_times.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    pool = linked(platform.machine(), "threads", ["-shared", "-Wl,-Bsymbolic", *POOL_SOURCES])
    (folder / "threads.so").write_bytes(pool)
    settings = {
        "context": CONTEXT_FUNCTIONS,
        "cycle_bytes": NETWORK_WEIGHT_BYTES,
        "weight_byte": POOL_BYTE,
        "seconds": TURN_SECONDS,
        "runs": MAX_RUNS + 1,
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    write_task_file(folder / _TASKS, task_file)


def library_of(kernels: Sequence[CompiledKernel]) -> bytes:
    with temporary_folder("the kernels") as folder:
        objects = {folder / f"{x.kernel.symbol}.o": x.kernel.object_code for x in kernels}
        for path, code in objects.items():
            path.write_bytes(code)
        return linked(platform.machine(), "the kernels", ["-shared", *objects, "-lm"])


def arguments_of(graph: ComputeGraph, kernels: Sequence[CompiledKernel]) -> dict[str, Any]:
    """Each array's first bytes and its size; and for each kernel, the weights it takes cold."""
    arrays, pooled = [], [at for at, stage in enumerate(graph.inputs) if is_pooled(graph, stage)]
    for at, values in enumerate(Example(graph).inputs):
        nbytes = 1 if at in pooled else max(each.prepared_bytes(at) for each in kernels)
        arrays.append((np.ravel(values)[:_SENT_VALUES].tobytes().hex(), nbytes))
    scratch_bytes = max(each.kernel.scratch_bytes for each in kernels)
    return {
        "arrays": [*arrays, ("00", graph.output.nbytes), ("00", scratch_bytes + 1)],
        "kernels": [
            (each.kernel.symbol, [(at, aligned(each.prepared_bytes(at))) for at in pooled])
            for each in kernels
        ],
    }


def pack_batches(folder: Path, model: CostModel, seed: int) -> None:
    task_file = read_task_file(task_file_of(folder / _TASKS))
    machine = machine_of(task_file.target, task_file.cores)
    with Cpu(DeviceOptions(task_file.target, None, TIMEOUT, TIMEOUT)) as device:
        for position, task in enumerate(task_file.tasks):
            if (path := folder / f"batches/{position:04}.json").exists():
                continue
            programs = programs_of(task, machine, model, seed)
            batch = batch_of(position, task, programs, device) if programs else []
            if kernels := [result.compiled for _, result in batch if result.compiled]:
                path.with_suffix(".so.xz").write_bytes(lzma.compress(library_of(kernels)))
                built = [(x, round(result.seconds, 2)) for x, result in batch if result.compiled]
                contents = {"task": position, "programs": built} | arguments_of(task.graph, kernels)
                with replacing(path) as draft:
                    draft.write_text(json.dumps(contents, separators=(",", ":")))
            print(f"{position + 1} of {len(task_file.tasks)}: {task.name}", flush=True)


def pack(given: argparse.Namespace) -> None:
    if not task_file_of(given.folder / _TASKS).exists():
        target = chosen_target(given)
        tasks = chosen_tasks(given, target)
        start_folder(
            given.folder, TaskFile("training tasks", target, given.threads, tasks, joins=True)
        )
    pack_batches(given.folder, load_model(given.model), given.seed)


def write_logs(given: argparse.Namespace) -> None:
    packed = read_task_file(task_file_of(given.folder / _TASKS))
    results = [*map(json.loads, (given.folder / "times.jsonl").read_text().splitlines())]
    for threads in {each["threads"] for each in results}:
        log = given.log.with_stem(f"{given.log.stem}-{threads}")
        task_file = replace(
            packed, cores=threads, target=packed.target.with_options(model=given.model)
        )
        if not log.exists():
            start_log(log, task_file)
        done = {trial.task for trial in read_tuning_log(log).trials}
        for result in (x for x in results if x["threads"] == threads and x["task"] not in done):
            position, stamp = result["task"], result["timestamp"]
            batch = json.loads((given.folder / f"batches/{position:04}.json").read_text())
            pairs = zip(batch["programs"], result["seconds"], strict=True)
            trials = [
                Trial(position, Program(*program), (float(f"{seconds:.4g}"),), 0, spent, stamp)
                for (program, spent), seconds in pairs
            ]
            append_trials(log, task_file, trials)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = parser.add_subparsers(required=True)
    (step := steps.add_parser("pack")).set_defaults(run=pack)
    step.add_argument("folder", type=Path)
    step.add_argument("--threads", type=int, required=True, help="that programs are chosen for")
    add_task_arguments(step)
    (step := steps.add_parser("logs")).set_defaults(run=write_logs)
    step.add_argument("folder", type=Path, help="with the times.jsonl that was written there")
    step.add_argument("log", type=Path)
    step.add_argument(
        "--model", required=True, help="that machine's, ending with LLVM's name of its CPU"
    )
    arguments = parser.parse_args()
    arguments.run(arguments)

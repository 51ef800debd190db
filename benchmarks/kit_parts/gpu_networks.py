"""One network's part of a kit for a GPU: several programs for each task, and all that makes a
library of whichever win. portable/gpu_trials.py and gpu_networks.py take it from there.

SYMBOL.cu      each program's source
network.c      the library's description, with room for any winner's weights and scratch
log.json       a record for each program, which lacks only its result; and the task file beside it
gpu.json       the tasks, with their programs and some of their right outputs; and the calls
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.cuda.nvcc import unbuilt
from tenset.backend.cuda.plan import GpuKernel, aligned
from tenset.backend.executable import Executable, Place
from tenset.backend.export import library_parts
from tenset.backend.link import link
from tenset.frontend.network import Network
from tenset.learning.models.table import new_model
from tenset.measure.example import is_pooled
from tenset.measure.gpu_trial import argument_bytes
from tenset.program.evaluate import evaluate
from tenset.program.machine import machine_of
from tenset.program.target import Target
from tenset.program.task import Task
from tenset.records.task_file import TaskFile, write_task_file
from tenset.records.tuning_log import Trial, append_trials
from tenset.runtime.cores import default_threads
from tenset.search.candidate import Candidate
from tenset.search.gpu.estimate import estimate_of
from tenset.tuning.task_search import TaskSearch

from .portable.gpu_trials import inputs_for, sampled
from .portable.weights import Arrays
from .recipes import Recipes, preparation

_EFFORT = 0.5  # of a search's, since trials will choose


class GpuWish(NamedTuple):
    architecture: str
    candidates: int


def pack_for_gpu(
    folder: Path,
    name: str,
    network: Network,
    tasks: Sequence[Task],
    recipes: Recipes,
    arrays: Arrays,
    wish: GpuWish,
    seed: int,
) -> None:
    folder.mkdir()
    target = Target("cuda").with_options(arch=wish.architecture)
    machine, model = machine_of(target, 1), new_model("analytical", seed)
    entries, trials, candidates = [], [], []
    for at, task in enumerate(tasks):
        search = TaskSearch(at, task, machine, model, seed, (), network.weight_bytes)
        proposed = search.evolution.propose(wish.candidates, effort=_EFFORT)
        own = {x.kernel.kernel.symbol: x for x in (_written(folder, task, y) for y in proposed)}
        candidates.append([*own.values()])
        trials += [Trial(at, each.program, (1,), 0, 0, 0) for each in own.values()]
        entries.append(_task_entry(task, own.values(), arrays, seed))
        for each, entry in zip(own.values(), entries[-1]["programs"], strict=True):
            estimate = estimate_of(*task.paired(each.program), machine, network.weight_bytes)
            entry["estimate_us"] = estimate.seconds * 1e6
    task_file = TaskFile(name, target, default_threads(), tuple(tasks))
    write_task_file(folder / "log.json", task_file)
    append_trials(folder / "log.json", task_file, trials)

    executable = _roomy(network, tasks, candidates, target)
    (folder / "network.c").write_bytes(library_parts(executable)["network.c"])
    numbers, calls = {task.graph.digest: at for at, task in enumerate(tasks)}, []
    for node, call in zip(network.nodes, executable.calls, strict=True):
        sources = [x in network.constants and recipes.source(network, x) for x in node.buffers[:-1]]
        task = numbers[node.graph.digest]
        calls.append({"task": task, "places": call.places, "error": call.error, "sources": sources})
    contents = {
        "tasks": entries,
        "calls": calls,
        "inputs": executable.inputs,
        "outputs": executable.outputs,
        "weights_bytes": executable.weights_bytes,
        "arena_bytes": executable.arena_bytes,
        "flushed_bytes": min(network.weight_bytes, 4 * machine.l3_bytes),
    }
    (folder / "gpu.json").write_text(json.dumps(contents, default=int))


def _written(folder: Path, task: Task, candidate: Candidate) -> Candidate:
    graph, steps = task.paired(candidate.program)
    source, symbol, launches, scratch_bytes, packings = unbuilt(graph, steps)
    (folder / f"{symbol}.cu").write_text(source)
    kernel = GpuKernel(symbol, b"", scratch_bytes, launches, 0, 0, 0, 0)
    return candidate._replace(compiled=CompiledKernel(kernel, graph, packings))


def _task_entry(task: Task, candidates: Sequence[Candidate], arrays: Arrays, seed: int) -> dict:
    graph, main = task.graph, task.graph.main_stage
    # Weights are as small as a trained network's.
    scale = (main.iterations / main.size) ** -0.5
    inputs = [
        {
            "size": stage.size,
            "dtype": stage.dtype,
            "scale": scale if stage.is_weight and stage.name in main.producers else 1,
            "is_weight": is_pooled(graph, stage),
        }
        for stage in graph.inputs
    ]
    values = [
        x.reshape(s.shape) for x, s in zip(inputs_for(inputs, seed), graph.inputs, strict=True)
    ]
    expected = evaluate(graph, values)
    kernels = {each.program.variant: each.kernel for each in candidates}
    return {
        "name": task.name,
        "calls": task.calls,
        "inputs": inputs,
        "output": {"size": expected.size, "dtype": graph.output.dtype},
        "expected": arrays.put(np.ascontiguousarray(sampled(expected.reshape(-1)))),
        "preparations": {
            variant: [preparation(kernel, *each, arrays) for each in enumerate(graph.inputs)]
            for variant, kernel in kernels.items()
        },
        "programs": [
            {
                "symbol": each.kernel.kernel.symbol,
                "variant": each.program.variant,
                "choices": dict(each.choices),
                "launches": each.kernel.kernel.launches,
                "scratch_bytes": each.kernel.kernel.scratch_bytes,
                "sizes": argument_bytes(each.kernel),
            }
            for each in candidates
        ],
    }


def _roomy(
    network: Network,
    tasks: Sequence[Task],
    candidates: Sequence[Sequence[Candidate]],
    target: Target,
) -> Executable:
    """Each call has weights of its own, and as much of them and of scratch as any candidate."""
    kernels, sizes = {}, {}
    for task, own in zip(tasks, candidates, strict=True):
        compiled = [each.kernel for each in own]
        kernels[task.graph.digest] = max(compiled, key=lambda each: each.kernel.scratch_bytes)
        sizes[task.graph.digest] = np.max([*map(argument_bytes, compiled)], axis=0).tolist()
    executable = link(network, kernels, {task.graph.digest: task.name for task in tasks}, target)
    calls, end = [], 0
    for node, call in zip(network.nodes, executable.calls, strict=True):
        pairs = zip(call.places, [*sizes[node.graph.digest], 0], strict=True)
        *starts, end = accumulate(
            (aligned(n) * (x.area == "weights") for x, n in pairs), initial=end
        )
        places = (
            Place("weights", start) if place.area == "weights" else place
            for place, start in zip(call.places, starts, strict=True)
        )
        calls.append(replace(call, places=tuple(places)))
    return replace(executable, calls=tuple(calls), weights=(), weights_bytes=end)

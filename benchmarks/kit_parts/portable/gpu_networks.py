"""Tune each network on the first GPU among the kit's programs, log the trials as `tune` would, and
check and time the library of the winners beside PyTorch."""

import json
import math
import shutil
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from tenset.backend.cuda.export_source import gpu_parts
from tenset.backend.cuda.plan import GpuKernel, GpuLaunch, usage_in
from tenset.backend.executable import Call, Executable, Place
from tenset.measure.gpu_requests import GpuFacts
from tenset.measure.timing import time_in_turns
from tenset.program.target import Target
from tenset.runtime.errors import TensetError
from tenset.runtime.library import Library, load
from tenset.runtime.ports import Port

from .accuracy import relative_error
from .cuda import find_tool
from .gpu_trials import Outcome, Trials
from .job import Job
from .linking import add_weights, compiler_for, driver_in, link, run_compiler
from .machine import usable_cpus
from .networks import network_of
from .peers import Network, torch_graph_of
from .report import one_line, say
from .weights import digest_of, library_weights

_UNBUILT, _FAILED_COST = 2, 1e10  # as a record has them


def measure_on_gpu(job: Job) -> None:
    names = [name for name, entry in job.contents["networks"].items() if entry["has_gpu_programs"]]
    if not names:
        return
    if not (nvcc := find_tool("nvcc")):
        return job.report.skip("the networks on a GPU: there is no nvcc; put it on PATH")
    tolerance = job.contents["tolerances"]["kernel"]
    with closing(Trials(_helper(job), job.kit, job.contents["seed"], tolerance)) as trials:
        try:
            gpu = trials.facts()
        except TensetError as error:
            return job.report.skip(f"the networks on a GPU: {error}")
        for name in names:
            if winners := _tuned(job, name, str(Path(nvcc).absolute()), gpu, trials):
                trials.close()
                job.apart(f"{name} on the GPU", _measure_library, name, winners)


def _helper(job: Job) -> Path:
    sources = [job.kit / "tenset/measure/gpu_trial.c"]
    sources += [driver_in(job) / "cuda" / name for name in ("api.c", "graph.c")]
    command = [*compiler_for(job), "-shared", "-o", "gpu_trial.so", *sources, "-ldl"]
    run_compiler(command, job.scratch, job.scratch)
    return job.scratch / "gpu_trial.so"


def _contents(job: Job, name: str) -> dict:
    return json.loads((job.kit / "networks" / name / "gpu/gpu.json").read_text())


def _built(job: Job, name: str, nvcc: str, capability: int, program: dict) -> GpuKernel:
    symbol = program["symbol"]
    (folder := job.scratch / f"{name}-{id(program)}").mkdir()
    shutil.copyfile(job.kit / "networks" / name / "gpu" / f"{symbol}.cu", folder / "kernel.cu")
    options = [f"-arch=sm_{capability}", *job.contents["nvcc_options"]]
    report = run_compiler([nvcc, *options, "kernel.cu", "-o", "kernel.fatbin"], folder, folder)
    image = (folder / "kernel.fatbin").read_bytes()
    shutil.rmtree(folder)
    launches = tuple(
        GpuLaunch(tuple(grid), tuple(block), tuple(map(tuple, arguments)))
        for grid, block, arguments in program["launches"]
    )
    return GpuKernel(
        symbol, image, program["scratch_bytes"], launches, 0, capability, *usage_in(report)
    )


def _tuned(
    job: Job, name: str, nvcc: str, gpu: GpuFacts, trials: Trials
) -> list[tuple[str, GpuKernel]]:
    """Each task's winner, with its variant; none if a task has no program that works."""
    contents = _contents(job, name)
    programs = [program for task in contents["tasks"] for program in task["programs"]]
    say(f"Building {len(programs)} kernels of {name} for the {gpu.name}")
    with ThreadPoolExecutor(usable_cpus()) as pool:
        build = partial(_built, job, name, nvcc, gpu.capability)
        builds = iter([pool.submit(build, program) for program in programs])
    log, winners = _Log(job, name, gpu), []
    with job.report.editing() as results:
        results["gpu"][name] = {"gpu": gpu._asdict(), "log": str(log.path), "tasks": []}
    for task in contents["tasks"]:
        rows, working = [], []
        for program, built in zip(task["programs"], builds, strict=False):
            row = {key: program[key] for key in ("choices", "estimate_us")}
            if failure := built.exception():
                outcome = Outcome(error=_UNBUILT, cause=one_line(failure))
            else:
                kernel = built.result()
                outcome = trials.measure(task, program, kernel, contents["flushed_bytes"])
                row |= {"registers": kernel.registers, "spilled_bytes": kernel.spilled_bytes}
            log.append(outcome)
            rows.append(row | {"latency_us": outcome.latency_seconds * 1e6})
            if outcome.error:
                job.report.fail(f"{name}, {task['name']}, {program['symbol']}: {outcome.cause}")
            else:
                working.append((outcome.latency_seconds, program["variant"], kernel))
        with job.report.editing() as results:
            row = {"name": task["name"], "calls": task["calls"], "programs": rows}
            results["gpu"][name]["tasks"].append(row)
        winners += [min(working, key=lambda each: each[0])[1:]] if working else []
    return winners if len(winners) == len(contents["tasks"]) else []


class _Log:
    """Beside the results, under a new name. Its records come in the order of the programs."""

    def __init__(self, job: Job, name: str, gpu: GpuFacts) -> None:
        packed, self._target = (
            job.kit / "networks" / name / "gpu/log.json",
            gpu.settled(Target("cuda")),
        )
        names = (f"{name}-B1-cuda{f'.{number}' * bool(number)}.json" for number in count())
        self.path = next(x for x in map(job.report.path.with_name, names) if not x.exists())
        self._records = map(json.loads, packed.read_text().splitlines())
        tasks = json.loads(Path(f"{packed}.tasks").read_text()) | {"target": str(self._target)}
        Path(f"{self.path}.tasks").write_text(json.dumps(tasks) + "\n")

    def append(self, outcome: Outcome) -> None:
        record, cost = next(self._records), min(outcome.latency_seconds, _FAILED_COST)
        record["i"][0][1] = str(self._target)
        record["r"] = [[cost], outcome.error, round(outcome.seconds, 3), round(time.time())]
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)


def _linked(job: Job, network: Network, winners: Sequence[tuple[str, GpuKernel]]) -> Path:
    contents, calls, recipes = _contents(job, network.name), [], []
    for call in contents["calls"]:
        task, (variant, kernel) = contents["tasks"][call["task"]], winners[call["task"]]
        places = tuple(Place(*each) for each in call["places"])
        calls.append(Call(task["name"], kernel, places, call["error"]))
        inputs = zip(places, call["sources"], task["preparations"][variant], strict=False)
        recipes += [
            {"offset": place.at} | source | steps for place, source, steps in inputs if source
        ]
    ports = (tuple(Port(*each) for each in contents[key]) for key in ("inputs", "outputs"))
    sizes = contents["weights_bytes"], contents["arena_bytes"]
    for part, content in gpu_parts(
        Executable(Target("cuda"), *ports, tuple(calls), (), *sizes)
    ).items():
        (network.scratch / part).write_bytes(content)
    shutil.copy(network.folder / "gpu/network.c", network.scratch)
    link(job, network.scratch, path := network.scratch / "model.so")
    add_weights(job, path, library_weights(recipes, network.values, network.arrays), sizes[0])
    return path


def _listed(outputs: object) -> list:
    return outputs if isinstance(outputs, list) else [outputs]


def _measure_library(job: Job, name: str, winners: Sequence[tuple[str, GpuKernel]]) -> None:
    (scratch := job.scratch / f"{name}-gpu").mkdir()
    network = network_of(job, name, scratch)
    library = load(_linked(job, network, winners))
    outputs, run = _listed(library(network.feed)), partial(library, network.feed)
    (samples,) = time_in_turns([run], job.seconds)
    row = {
        "error": relative_error(outputs, network.expected),
        "same_bits_each_run": [*map(digest_of, outputs)] == [*map(digest_of, _listed(run()))],
        "with_copies_ms": statistics.median(samples) * 1e3,
    }
    _keep(job, name, row)
    say(f"{name} on the GPU: {row['with_copies_ms']:.3f} ms with copies, error {row['error']:.0e}")
    if row["error"] > (tolerance := job.contents["tolerances"]["network"]):
        job.report.fail(
            f"{name} on the GPU: the error is {row['error']:.1e}, and the limit {tolerance:.0e}"
        )
    if not row["same_bits_each_run"]:
        job.report.fail(f"{name} on the GPU: the bits differ from run to run")
    if "torch" in job.peers:
        _beside_torch(job, network, library, outputs)
    shutil.rmtree(scratch)


def _keep(job: Job, name: str, row: dict) -> None:
    with job.report.editing() as results:
        results["gpu"][name] |= row


def _beside_torch(job: Job, network: Network, library: Library, outputs: list[np.ndarray]) -> None:
    """Both take and leave their arrays on the GPU."""
    import torch

    from .torch_network import graphed_forms

    if not torch.cuda.is_available():
        return job.report.skip("torch on the GPU: this PyTorch finds none")
    feed = {port: torch.from_numpy(array).cuda() for port, array in network.feed.items()}
    shared = [torch.from_dlpack(each) for each in _listed(library(feed))]
    if not all(map(np.array_equal, (each.cpu().numpy() for each in shared), outputs)):
        job.report.fail(f"{network.name} on the GPU: PyTorch's arrays give other bits than NumPy's")
    try:
        forms = graphed_forms(*torch_graph_of(network), feed)
    except RuntimeError as error:
        return job.report.skip(f"torch on the GPU, {network.name}: {one_line(error)}")
    runs = [partial(library, feed, out=shared), *forms.values()]
    ours, *theirs = (statistics.median(each) * 1e3 for each in time_in_turns(runs, job.seconds))
    fastest, form = min(zip(theirs, forms, strict=True))
    error = relative_error([each.cpu().numpy() for each in forms[form]()], network.expected)
    peer = {"version": str(torch.__version__), "form": form, "error": error, "latency_ms": fastest}
    is_right = error <= job.contents["tolerances"]["network"]
    peer["ratio"] = ours / fastest if is_right else math.nan
    _keep(job, network.name, {"latency_ms": ours, "torch": peer})
    say(f"{network.name} on the GPU: {ours:.3f} ms, {peer['ratio']:.2f} times PyTorch's")

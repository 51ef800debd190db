"""Check and time one network at each number of threads, in turns with the peers."""

import itertools
import json
import platform
import shutil
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tenset.measure.timing import NoiseWatch, time_in_turns
from tenset.runtime.errors import TensetError
from tenset.runtime.library import Library, load

from .accuracy import relative_error
from .job import Job
from .linking import add_weights, cpu_problem, link
from .peers import Network, Peers
from .report import counted, say
from .weights import Arrays, digest_of, library_weights, seeded_values

_LEAST_RUNS = 3
_REPEATS_SHARE = 0.25  # of --seconds, for comparing bits, and again for timing each kernel


def network_of(job: Job, name: str, scratch: Path) -> Network:
    entry, arrays = job.contents["networks"][name], Arrays(job.kit)
    values = seeded_values(entry["seeded"], job.contents["seed"])
    if digest_of(values) != entry["weights_digest"]:
        raise TensetError(f"NumPy {np.__version__} makes other weights from the seed; try another")
    feed = {port: arrays.get(digest) for port, digest in entry["inputs"].items()}
    expected = [arrays.get(digest) for digest in entry["outputs"]]
    folder = job.kit / "networks" / name
    return Network(name, folder, scratch, arrays, entry["seeded"], values, feed, expected)


def measure_network(job: Job, name: str) -> None:
    entry = job.contents["networks"][name]
    folder, scratch = job.kit / "networks" / name, job.scratch / name
    scratch.mkdir()
    if not (target := _target_for(job, name, folder, scratch)):
        return
    network = network_of(job, name, scratch)
    built, rows = entry["targets"][target], []
    with job.report.editing() as contents:
        about = {"target": target, "llvm_target": built["target"], "flops": entry["flops"]}
        contents["networks"][name] = about | {"runs": rows}
    peers = Peers(job, network)

    def library_for(threads: int) -> dict:
        libraries = built["libraries"]
        return next((each for each in libraries if each["cores"] >= threads), libraries[-1])

    for chosen, counts in itertools.groupby(job.thread_counts, library_for):
        path = _linked(job, network, folder / chosen["folder"])
        for row in _measured(job, network, path, list(counts), peers):
            rows.append(row := {"library_cores": chosen["cores"]} | row)
            row["efficiency"] = rows[0]["latency_ms"] / row["latency_ms"] / row["threads"]
            row["kernels"] = row.pop("kernels")  # the long part goes last
            with job.report.editing() as contents:
                contents["networks"][name]["runs"] = rows
            _tell(job, f"{name} ({target}), {counted(row['threads'], 'thread')}", row)
        path.unlink()
    shutil.rmtree(scratch)


def _target_for(job: Job, name: str, folder: Path, scratch: Path) -> str | None:
    """The first whose library takes this CPU."""
    causes = []
    for target, built in job.contents["networks"][name]["targets"].items():
        if job.target not in (None, target):
            continue
        problem = f"this CPU is no {built['architecture']}"
        if built["architecture"] == platform.machine():
            bare = _without_weights(job, folder / built["libraries"][0]["folder"], scratch)
            if not (problem := cpu_problem(shutil.copy(bare, bare.with_suffix(".probe")))):
                return target
        causes.append(f"for {target}, {problem}")
    job.report.skip(f"{name}: {'; '.join(causes)}; pack a kit with other --targets")
    return None


def _without_weights(job: Job, parts: Path, scratch: Path) -> Path:
    if not (path := scratch / f"{parts.name}.so").exists():
        link(job, parts, path)
    return path


def _linked(job: Job, network: Network, parts: Path) -> Path:
    path = _without_weights(job, parts, network.scratch)
    weights = json.loads((parts / "weights.json").read_text())
    made = library_weights(weights["recipes"], network.values, network.arrays)
    add_weights(job, path, made, weights["size_bytes"])
    return path


def _measured(
    job: Job, network: Network, path: Path, counts: Sequence[int], peers: Peers
) -> Iterator[dict]:
    feed, repeat_seconds = network.feed, job.seconds * _REPEATS_SHARE
    library = load(path, 1)
    bits_alone = _bits(_outputs(library, feed))
    kernels_alone = _task_ms(library, feed, repeat_seconds)
    for threads in counts:
        library = load(path, threads)
        outputs = _outputs(library, feed)
        rivals, watch = peers.on(threads), NoiseWatch()
        functions = [lambda library=library: library(feed), *(x.run for x in rivals.values())]
        samples, *others = time_in_turns(functions, job.seconds)
        noise, latency_ms = watch.complaint([samples]), _median_ms(samples)
        repeats = [_bits(_outputs(library, feed)) for _ in _turns(repeat_seconds)]
        kernels = kernels_alone if threads == 1 else _task_ms(library, feed, repeat_seconds)
        calls = Counter(task for task, _ in library.profile(feed))
        yield {
            "threads": threads,
            "error": relative_error(outputs, network.expected),
            "same_bits_each_run": set(repeats) == {_bits(outputs)},
            "same_bits_as_one_thread": _bits(outputs) == bits_alone,
            "latency_ms": latency_ms,
            "least_ms": min(samples) * 1e3,
            "noise": noise,
            "peers": {
                peer: {
                    "version": rival.version,
                    "form": rival.form,
                    "error": rival.error,
                    "latency_ms": _median_ms(times),
                    "ratio": latency_ms / _median_ms(times),
                }
                for (peer, rival), times in zip(rivals.items(), others, strict=True)
            },
            "kernels": [
                {"task": task, "calls": calls[task], "ms": ms, "one_thread_ms": kernels_alone[task]}
                for task, ms in kernels.items()
            ],
        }
        del rivals, functions  # or two sessions of each peer would be in memory


def _tell(job: Job, what: str, row: dict) -> None:
    ratios = "".join(f", {each['ratio']:.2f} of {peer}" for peer, each in row["peers"].items())
    say(
        f"{what}: {row['latency_ms']:.2f} ms, efficiency {row['efficiency']:.2f}{ratios}, "
        f"error {row['error']:.0e}" + " (noisy)" * bool(row["noise"])
    )
    if row["error"] > (tolerance := job.contents["tolerances"]["network"]):
        job.report.fail(f"{what}: the error is {row['error']:.1e}, and the limit {tolerance:.0e}")
    if not row["same_bits_each_run"]:
        job.report.fail(f"{what}: the bits differ from run to run")


def _outputs(library: Library, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    outputs = library(feed)
    return outputs if isinstance(outputs, list) else [outputs]


def _bits(outputs: Sequence[np.ndarray]) -> tuple[str, ...]:
    return tuple(map(digest_of, outputs))


def _median_ms(seconds: Sequence[float]) -> float:
    return statistics.median(seconds) * 1e3


def _turns(seconds: float) -> Iterator[int]:
    end = time.perf_counter() + seconds
    return itertools.takewhile(
        lambda turn: turn < _LEAST_RUNS or time.perf_counter() < end, itertools.count()
    )


def _task_ms(library: Library, feed: Mapping[str, np.ndarray], seconds: float) -> dict[str, float]:
    """By task: the sum of its calls' medians."""
    profiles, totals = [library.profile(feed) for _ in _turns(seconds)], defaultdict(float)
    for call in zip(*profiles, strict=True):
        totals[call[0][0]] += _median_ms([each for _, each in call])
    return totals

"""`--n-trials 0` against 200 trials, on published models with open sizes and real inputs.

    python -m benchmarks.untuned FOLDER [--only NAME ...]

The two libraries run each size in turns. A model's figure is the ratio of their total times, as a
mean over the seeds. Files and results in FOLDER are reused, so a run resumes.
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.commands import Results
from benchmarks.published_models import WORKLOADS, minilm
from benchmarks.published_models.downloads import fetched, from_hub
from benchmarks.published_models.engines import OnnxRuntimeEngine, TensetEngine
from benchmarks.published_models.libraries import apart, compiled
from benchmarks.published_models.workload import Case, Engines
from tenset.runtime.cores import default_threads

_INT8 = {"minilm": partial(from_hub, minilm.REPOSITORY, "onnx/model_quantized.onnx")}
_WORKLOADS = WORKLOADS | {"minilm.int8": replace(minilm.WORKLOAD, networks=_INT8)}
_SECONDS_OF_A_SIZE, _LEAST_TURNS = 1.0, 9


def measure(name: str, seed: int, folder: Path) -> dict:
    workload, threads, suffix = _WORKLOADS[name], default_threads(), Path(name).suffix
    files = {x: fetched(folder, x + suffix, write) for x, write in workload.networks.items()}
    sides = []
    for trials in (0, 200):
        options = {"n_trials": trials, "seed": seed}
        paths = {each: folder / f"{path.stem}.trials{trials}.so" for each, path in files.items()}
        for each, path in paths.items():
            compiled(files[each], path, True, options)
        sides.append({each: TensetEngine(path, threads) for each, path in paths.items()})
    cases = [*workload.cases(folder, {x: OnnxRuntimeEngine(path, 1) for x, path in files.items()})]
    return {case.size: _in_turns(case, *sides) for case in cases}


def _in_turns(case: Case, untuned: Engines, tuned: Engines) -> tuple[float, float]:
    """The tuned library's seconds, and the median of the other's over them, turn by turn."""
    turns, end = list[tuple[float, float]](), time.monotonic() + _SECONDS_OF_A_SIZE
    while len(turns) < _LEAST_TURNS or time.monotonic() < end:
        turns.append((_seconds(case, untuned), _seconds(case, tuned)))
    return statistics.median(x for _, x in turns), statistics.median(a / b for a, b in turns)


def _seconds(case: Case, engines: Engines) -> float:
    case.run(engines)  # while the other library's threads go to sleep
    start = time.perf_counter()
    case.run(engines)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS))
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    results, mixes = Results(folder := given.folder.resolve()), []
    print("| model | whole mix | worst size |\n|---|--:|--:|")
    for name in given.only:
        runs = [
            results.get(f"{name} untuned, seed {seed}", partial(apart, measure, name, seed, folder))
            for seed in range(given.seeds)
        ]
        totals = (
            sum(x * ratio for x, ratio in run.values()) / sum(x for x, _ in run.values())
            for run in runs
        )
        mixes.append(statistics.fmean(totals))
        worst = max(statistics.fmean(run[size][1] for run in runs) for size in runs[0])
        print(f"| {name} | {mixes[-1]:.3f} | {worst:.3f} |", flush=True)
    print(f"| mean | {statistics.fmean(mixes):.3f} | |")


if __name__ == "__main__":
    main()

"""Today's tenset over an earlier commit's: latency, the time of `tune`, and of `make-dataset`.

Each network is built three ways: with no trials, after a search of its own, and from the earlier
commit's log. Their libraries are compared run by run. A second run in FOLDER measures only what is
missing. With --builds it measures only the time from file to library with no trials.
"""

import argparse
import io
import os
import statistics
import subprocess
import tarfile
from functools import partial
from pathlib import Path
from unittest import mock

from commands import Results, Run, run_tenset
from duel import relative_latencies
from networks import onnx_file

_TURNS = 150
_DATASET_TURNS = 5


def run_of(folder: Path, is_earlier: bool, *words: object) -> Run:
    with mock.patch.dict(os.environ, {"PYTHONPATH": str(folder / "earlier")} if is_earlier else {}):
        return run_tenset(folder, *words)


def seconds_of(folder: Path, is_earlier: bool, *words: object) -> float:
    return run_of(folder, is_earlier, *words).seconds


def building(network: str, turns: int, folder: Path) -> dict:
    """Medians over the turns, each with a seed of its own. One more comes first and does not
    count, since in it each side compiles its Python and its featurizer."""
    model, rows = onnx_file(network, folder), []
    libraries = {True: folder / "earlier.so", False: folder / "today.so"}
    for turn in range(1 + turns):
        words = "tune", "--network", model, "--n-trials", 0, "--seed", turn, "--output"
        order = bool(turn % 2), not turn % 2  # so that drift favours neither
        runs = {side: run_of(folder, side, *words, libraries[side]) for side in order}
        if turn:
            earlier, today = runs[True], runs[False]
            latencies = relative_latencies([libraries[True], libraries[False]], _TURNS)
            rows.append(
                {
                    "earlier, s": earlier.seconds,
                    "today, s": today.seconds,
                    "time": today.seconds / earlier.seconds,
                    "CPU time": today.cpu_seconds / earlier.cpu_seconds,
                    "latency": latencies[1] / latencies[0],
                }
            )
        for library in libraries.values():
            library.unlink()
    return medians_of(rows)


def medians_of(rows: list[dict]) -> dict:
    return {name: statistics.median(row[name] for row in rows) for name in rows[0]}


def measure(network: str, seed: int, folder: Path) -> dict:
    model, log = onnx_file(network, folder), ("--log-file", f"{network}-{seed}-earlier.json")
    builds = {
        "earlier untuned": ("--n-trials", 0),
        "untuned": ("--n-trials", 0),
        "earlier tuned": log,
        "tuned": (),
    }
    builds = dict([*builds.items()][:: -1 if seed % 2 else 1])  # so that drift favours neither
    builds["replayed"], seconds = (*log, "--eval-only"), {}
    libraries = [folder / f"{name}.so" for name in builds]
    for (name, flags), library in zip(builds.items(), libraries, strict=True):
        words = "tune", "--network", model, "--seed", seed, "--output", library, *flags
        seconds[name] = seconds_of(folder, name.startswith("earlier"), *words)
    latency = dict(zip(builds, relative_latencies(libraries, _TURNS), strict=True))
    for library in libraries:
        library.unlink()
    return {
        "no trials": latency["untuned"] / latency["earlier untuned"],
        "200 trials": latency["tuned"] / latency["earlier tuned"],
        "its log": latency["replayed"] / latency["earlier tuned"],
        "time of tune, no trials": seconds["untuned"] / seconds["earlier untuned"],
        "time of tune, 200 trials": seconds["tuned"] / seconds["earlier tuned"],
    }


def featurizing(folder: Path, logs: Path) -> dict:
    """The first turn compiles each side's featurizer, and does not count."""
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for turn in range(1 + _DATASET_TURNS):
        for is_earlier in (bool(turn % 2), not turn % 2):
            seconds[is_earlier].append(
                seconds_of(folder, is_earlier, "make-dataset", "--logs", logs)
            )
            (folder / "dataset.pkl").unlink()
    return {"time": statistics.median(seconds[False][1:]) / statistics.median(seconds[True][1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("commit")
    parser.add_argument("networks", nargs="*", default=["resnet_50", "mobilenet_v2", "bert_base"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--builds", action="store_true", help="only builds with no trials")
    parser.add_argument("--logs", type=Path, help="to featurize (default: the shipped records)")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    results = Results(folder)
    command = ["git", "-C", Path(__file__).parents[1], "archive", arguments.commit, "tenset"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(folder / "earlier", filter="data")
    for network in arguments.networks:
        if arguments.builds:
            turns = arguments.seeds
            row = results.get(
                f"{network}, {turns} builds", partial(building, network, turns, folder)
            )
        else:
            row = medians_of(
                [
                    results.get(f"{network}, seed {seed}", partial(measure, network, seed, folder))
                    for seed in range(arguments.seeds)
                ]
            )
        if network == arguments.networks[0]:
            print(f"| network | {' | '.join(row)} |\n|---|{'--:|' * len(row)}")
        print(f"| {network} | {' | '.join(f'{each:.3f}' for each in row.values())} |", flush=True)
    if arguments.builds:
        return
    logs = (arguments.logs or folder / "earlier" / "tenset" / "shipped" / "records").resolve()
    ratio = results.get(f"make-dataset of {logs}", partial(featurizing, folder, logs))["time"]
    print(f"\nTime of make-dataset: {ratio:.3f}")


if __name__ == "__main__":
    main()

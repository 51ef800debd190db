"""What the cost model is worth: tune one network in several ways, and time all results in turns.

It needs the `benchmarks` extra. A second run in FOLDER measures only what is missing.
FOLDER/search.svg shows latency against search time, with MetaSchedule's and Ansor's.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import public_records
from commands import Results, run_tenset
from duel import duel, relative_latencies
from networks import onnx_file
from search_plot import Point, draw

from tenset.runtime.cores import default_threads

WAYS = {  # trials, and other flags of tune
    "shipped model": (200, []),
    "shipped model, no trials": (0, []),
    "xgb from nothing": (200, ["--cost-model", "xgb"]),
    "random": (200, ["--cost-model", "random"]),
    "random, five times the trials": (1000, ["--cost-model", "random"]),
    "xgb from nothing, long": (5000, ["--cost-model", "xgb"]),
}
_ONE_SEED_FROM_TRIALS = 5000
_PEER_TRIALS = 200
_DUEL_SECONDS, _CLOSE_TURNS = 4, 150


def tune(way: str, seed: int, model: Path, folder: Path) -> dict:
    trials, flags = WAYS[way]
    library = f"{way}, seed {seed}.so"
    flags = [*flags, "--n-trials", trials, "--seed", seed, "--output", library]
    return run_tenset(folder, "tune", "--network", model, *flags)._asdict()


def run_peer(name: str, python: Path, environment: dict | None, model: Path, folder: Path) -> dict:
    shutil.rmtree(folder / name, ignore_errors=True)  # of a run that was stopped
    script = Path(__file__).parent / "peers" / f"{name.lower()}.py"
    flags = "--trials", _PEER_TRIALS, "--threads", default_threads()
    with (folder / f"{name}.txt").open("w") as messages:
        command = list(map(str, (python, script, model, folder / name, *flags)))
        subprocess.run(command, env=environment, check=True, stdout=messages, stderr=messages)
    return json.loads((folder / name / "result.json").read_text())


def peer_point(name: str, run: dict) -> Point:
    ratio = run["latency_seconds"] / run["onnxruntime_seconds"]
    return Point(name, run["trials"], run["search_seconds"], ratio)


def search_seconds(runs: list[dict]) -> float:
    return statistics.median(run["result"]["search_seconds"] for run in runs)


def print_table(
    runs: dict[str, list[dict]],
    latencies_ms: dict[str, list[float]],
    reference_ms: float,
    peers: dict[str, dict],
) -> None:
    print("| search | trials | search time | latency | over ONNX Runtime's | each seed |")
    print("|---|--:|--:|--:|--:|---|")
    for way, each_ms in latencies_ms.items():
        seconds, median_ms = search_seconds(runs[way]), statistics.median(each_ms)
        ratios = ", ".join(f"{ms / reference_ms:.2f}" for ms in each_ms)
        print(
            f"| {way} | {WAYS[way][0]:,} | {seconds:.0f} s | {median_ms:.1f} ms "
            f"| {median_ms / reference_ms:.3f} | {ratios} |"
        )
    for name, run in peers.items():
        print(
            f"| {name} | {run['trials']} | {run['search_seconds']:.0f} s "
            f"| {run['latency_seconds'] * 1e3:.1f} ms | {peer_point(name, run).ratio:.3f} | |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--network", default="resnet_50")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--metaschedule", action="store_true", help="also run MetaSchedule")
    parser.add_argument(
        "--ansor", type=Path, metavar="VENV", help="also run Ansor; see peers/ansor.py"
    )
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    results, model = Results(folder), onnx_file(arguments.network, folder)

    runs: dict[str, list[dict]] = {way: [] for way in WAYS}
    for seed in range(arguments.seeds):
        for way, (trials, _) in WAYS.items():
            if not seed or trials < _ONE_SEED_FROM_TRIALS:
                once = partial(tune, way, seed, model, folder)
                runs[way].append(results.get(f"{way}, seed {seed}", once))
    libraries = [folder / run["result"]["output"] for way in WAYS for run in runs[way]]
    timed = results.get(
        f"duel of {arguments.seeds} seeds", partial(duel, model, libraries, _DUEL_SECONDS)
    )
    shares = results.get(
        f"close turns of {arguments.seeds} seeds",
        lambda: {"shares": relative_latencies(libraries, _CLOSE_TURNS)},
    )["shares"]
    in_order = (share * statistics.geometric_mean(timed["tenset_ms"]) for share in shares)
    latencies_ms = {way: [next(in_order) for _ in runs[way]] for way in WAYS}

    interpreters = {"MetaSchedule": (Path(sys.executable), None)} if arguments.metaschedule else {}
    if arguments.ansor:
        interpreters["Ansor"] = public_records.ansor_interpreter(arguments.ansor)
    peers = {
        name: results.get(name, partial(run_peer, name, *interpreter, model, folder))
        for name, interpreter in interpreters.items()
    }

    reference_ms = timed["onnxruntime_ms"]
    print_table(runs, latencies_ms, reference_ms, peers)
    points = [
        Point(
            f"tenset, {way.partition(',')[0]}",
            trials,
            search_seconds(runs[way]),
            statistics.median(latencies_ms[way]) / reference_ms,
        )
        for way, (trials, _) in WAYS.items()
        if trials
    ]
    points += [peer_point(name, run) for name, run in peers.items()]
    draw(points, arguments.network, folder / "search.svg")


if __name__ == "__main__":
    main()

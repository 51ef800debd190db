"""Tuning through RPC on loopback against tuning here, and eight replaying servers against one.

It needs the `benchmarks` extra. A second run in FOLDER measures only what is missing.
"""

import argparse
import json
import shutil
import statistics
from functools import partial
from pathlib import Path

from commands import Results, run_tenset
from duel import relative_latencies
from loopback import Tracker

from tenset.records.folders import find_logs
from tenset.records.record import read_records

_PROGRAMS_OF_A_SERVER, _BATCH = 48, 8
_SLOWDOWNS = 1, 4  # at the recorded pace, two cores cannot build for eight servers


def tuned_both_ways(network: str, seed: int, folder: Path) -> dict:
    tune, libraries = (
        ["tune", "--network", network, "--seed", seed],
        [folder / "here.so", folder / "rpc.so"],
    )
    here = run_tenset(folder, *tune, "--output", libraries[0])
    with Tracker() as tracker:
        tracker.serve(1)
        remote = run_tenset(folder, *tune, "--output", libraries[1], *tracker.flags)
    latencies = relative_latencies(libraries, 150)
    return {"here": here.seconds, "rpc": remote.seconds, "latency": latencies[1] / latencies[0]}


def replayed(servers: int, recorded: Path, folder: Path) -> dict:
    """Each server gets the same number of programs. The rate is of the whole command."""
    shutil.rmtree(folder / "dataset", ignore_errors=True)
    run_tenset(folder, "dump-network-info", "--network", "resnet_18", "--batch-size", 1)
    run_tenset(
        folder, "dump-programs", "--size", _PROGRAMS_OF_A_SERVER * servers // 6, "--end-idx", 6
    )
    with Tracker() as tracker:
        tracker.serve(servers, [Path(__file__).with_name("replay_server.py").absolute(), recorded])
        run = run_tenset(folder, "measure-programs", "--batch-size", _BATCH, *tracker.flags)
    return {"records": run.result["records"], "seconds": run.seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("logs", type=Path, help="Ansor's, whose measuring times are replayed")
    parser.add_argument("--network", default="resnet_50")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    results, network = Results(folder), arguments.network
    runs = [
        results.get(f"{network}, seed {seed}", partial(tuned_both_ways, network, seed, folder))
        for seed in range(arguments.seeds)
    ]
    here, rpc, latency = (
        statistics.median(run[key] for run in runs) for key in ("here", "rpc", "latency")
    )
    print(
        f"Here {here:.0f} s, RPC {rpc:.0f} s: {rpc / here:.2f} times as long, "
        f"{latency:.3f} times the latency"
    )

    costs = [next(read_records(log)).seconds for log in find_logs([arguments.logs])]
    for slowdown in _SLOWDOWNS:
        (recorded := folder / "recorded.json").write_text(json.dumps([slowdown * c for c in costs]))
        rows = [
            results.get(f"{n} servers, {slowdown}x", partial(replayed, n, recorded, folder))
            for n in (1, 8)
        ]
        one, eight = (row["records"] / row["seconds"] for row in rows)
        print(
            f"At {slowdown * statistics.fmean(costs):.1f} s a program, one server measures "
            f"{one:.2f} a second and eight {eight:.2f}: {eight / one:.1f} times as many"
        )


if __name__ == "__main__":
    main()

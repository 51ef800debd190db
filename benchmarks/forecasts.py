"""`tenset estimate-latency` without a log, against the libraries that `tune --n-trials 0` builds.

A second run in FOLDER measures only what is missing.
"""

import argparse
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
from commands import Results, run_tenset, tuned_library
from fma_share import peak_gflops

from tenset.frontend import zoo
from tenset.runtime.cores import default_threads
from tenset.system.imports import claim_process


def measure(network: str, folder: Path) -> dict:
    library = tuned_library(folder, Path(network).stem, network, "--n-trials", 0)
    timed = run_tenset(folder, "bench", library, "--profile").result
    library.unlink()
    return timed | {"peak_gflops": peak_gflops(default_threads())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("networks", nargs="*", default=zoo.NAMES, help="default: the zoo")
    arguments = parser.parse_args()
    claim_process()
    results, networks, kernels = Results(folder := arguments.folder.resolve()), [], []
    print("| network | estimate | range | measured | off by | the host's peak |")
    print("|---|--:|--:|--:|--:|--:|")
    for network in arguments.networks:
        found = run_tenset(folder, "estimate-latency", "--network", network).result
        timed = results.get(network, partial(measure, network, folder))
        estimate_ms, (least, most), ms = (
            found["estimated_latency_ms"],
            found["range_ms"],
            timed["median_ms"],
        )
        print(
            f"| {network} | {estimate_ms:.1f} ms | {least:.1f} to {most:.1f} | {ms:.1f} ms "
            f"| {estimate_ms / ms - 1:+.0%} | {timed['peak_gflops']:.0f} GFLOPS |",
            flush=True,
        )
        networks.append(ms / estimate_ms)
        estimates: Counter[str] = Counter()
        for task in found["by_task"]:
            estimates[task["name"]] += task["weight"] * (task["latency_ms"] or 0)
        kernels += [
            x["total_ms"] / estimates[x["name"]] for x in timed["kernels"] if estimates[x["name"]]
        ]
    print(f"\nOff by {np.median(np.abs(1 / np.array(networks) - 1)):.0%} at the median")
    for name, ratios in (("networks", networks), ("kernels", kernels)):
        ends = np.percentile(ratios, [10, 50, 90]).round(2)
        print(f"Measured over estimated, of {len(ratios)} {name}, at 10%, 50% and 90%: {ends}")


if __name__ == "__main__":
    main()

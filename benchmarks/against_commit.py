"""The latency of today's libraries over that of an earlier commit's, compared run by run.

Each network is built three ways: with no trials, after a search of its own, and from the earlier
commit's log. A second run in FOLDER measures only what is missing.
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

from commands import Results, run_tenset
from duel import relative_latencies
from networks import onnx_file

_TURNS = 150


def measure(network: str, seed: int, folder: Path) -> dict:
    def build(name: str, is_earlier: bool, *flags: object) -> Path:
        library = folder / f"{name}.so"
        with mock.patch.dict(
            os.environ, {"PYTHONPATH": str(folder / "earlier")} if is_earlier else {}
        ):
            run_tenset(
                folder, "tune", "--network", model, "--seed", seed, "--output", library, *flags
            )
        return library

    model, log = onnx_file(network, folder), ("--log-file", f"{network}-{seed}-earlier.json")
    libraries = [
        build("earlier-untuned", True, "--n-trials", 0),
        build("untuned", False, "--n-trials", 0),
        build("earlier", True, *log),
        build("tuned", False),
        build("replayed", False, *log, "--eval-only"),
    ]
    earlier_untuned, untuned, earlier, tuned, replayed = relative_latencies(libraries, _TURNS)
    for library in libraries:
        library.unlink()
    return {
        "no trials": untuned / earlier_untuned,
        "200 trials": tuned / earlier,
        "its log": replayed / earlier,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("commit")
    parser.add_argument("networks", nargs="*", default=["resnet_50", "mobilenet_v2", "bert_base"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    results = Results(folder)
    command = ["git", "-C", Path(__file__).parents[1], "archive", arguments.commit, "tenset"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(folder / "earlier", filter="data")
    print("| network | no trials | 200 trials | its log |\n|---|--:|--:|--:|")
    for network in arguments.networks:
        runs = [
            results.get(f"{network}, seed {seed}", partial(measure, network, seed, folder))
            for seed in range(arguments.seeds)
        ]
        medians = (f"{statistics.median(run[way] for run in runs):.3f}" for way in runs[0])
        print(f"| {network} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()

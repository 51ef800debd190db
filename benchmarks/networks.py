"""Give each network's ONNX file to tenset's default search, ONNX Runtime and OpenVINO.

It needs the `benchmarks` extra. A second run in FOLDER measures only what is missing.
"""

import argparse
import shlex
import statistics
from functools import partial
from pathlib import Path

from commands import Results, run_tenset
from duel import duel

from tenset.frontend import zoo

_DUEL_SECONDS = 2


def onnx_file(network: str, folder: Path) -> Path:
    if zoo.is_file_name(network):
        return Path(network).resolve()
    if not (path := folder / f"{network}.onnx").exists():
        run_tenset(folder, "networks", network, "--output", path)
    return path


def measure(words: list[str], seed: int, folder: Path) -> dict:
    """`words` are the network, and then any flags for tune."""
    model, library = onnx_file(words[0], folder), folder / "model.so"
    flags = [*words[1:], "--seed", seed, "--output", library]
    run = run_tenset(folder, "tune", "--network", model, *flags)
    result = run._asdict() | duel(model, [library], _DUEL_SECONDS)
    library.unlink()
    return result


def medians_of(runs: list[dict]) -> dict[str, float]:
    figures = [
        {
            "seconds": run["seconds"],
            "gb": run["memory_bytes"] / 1e9,
            "ms": run["tenset_ms"][0],
            "onnxruntime": run["tenset_ms"][0] / run["onnxruntime_ms"],
            "openvino": run["tenset_ms"][0] / run["openvino_ms"],
            "estimate": run["result"]["estimated_latency_ms"] / run["result"]["latency_ms"] - 1,
            "error": run["tenset_error"],
        }
        for run in runs
    ]
    return {name: statistics.median(each[name] for each in figures) for name in figures[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "networks",
        nargs="*",
        default=zoo.NAMES,
        help='default: the zoo; each may carry flags, as in "minilm.onnx --input-shape ids=1,128"',
    )
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    results, runs = Results(folder), {network: [] for network in arguments.networks}
    for seed in range(arguments.seeds):
        for network, done in runs.items():
            once = partial(measure, shlex.split(network), seed, folder)
            done.append(results.get(f"{network}, seed {seed}", once))

    rows = {Path(shlex.split(network)[0]).name: medians_of(runs[network]) for network in runs}
    print("| network | command | memory | latency | ONNX Runtime | OpenVINO | estimate | error |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, row in rows.items():
        print(
            f"| {name} | {row['seconds']:.0f} s | {row['gb']:.1f} GB | {row['ms']:.1f} ms "
            f"| {row['onnxruntime']:.2f} | {row['openvino']:.2f} | {row['estimate']:+.0%} "
            f"| {row['error']:.0e} |"
        )
    means = [
        statistics.geometric_mean(row[peer] for row in rows.values())
        for peer in ("onnxruntime", "openvino")
    ]
    print(f"| geometric mean | | | | {means[0]:.2f} | {means[1]:.2f} | | |")


if __name__ == "__main__":
    main()

"""Give each network's ONNX file to tenset's default search, ONNX Runtime and OpenVINO.

It needs the `benchmarks` extra. A second run in FOLDER measures only what is missing.

"FMA peak" is a network's operations per second over those of a kernel that only multiplies and adds
in registers, timed right after it on the same threads. A convolution that runs as Winograd's counts
with the operations of the direct one, so that share can pass 100%.
"""

import argparse
import shlex
import statistics
from functools import partial
from pathlib import Path

from commands import Results, run_tenset
from duel import duel
from fma_share import direct_flops, peak_gflops

from tenset.frontend import zoo
from tenset.runtime.cores import default_threads
from tenset.system.imports import claim_process

_DUEL_SECONDS = 2
_PEERS = "onnxruntime", "openvino"
_COLUMNS = {
    "seconds": ("command", "{:.0f} s"),
    "gb": ("memory", "{:.1f} GB"),
    "ms": ("latency", "{:.1f} ms"),
    "onnxruntime": ("ONNX Runtime", "{:.2f}"),
    "share": ("FMA peak", "{:.0%}"),
    "openvino": ("OpenVINO", "{:.2f}"),
    "estimate": ("estimate", "{:+.0%}"),
    "error": ("error", "{:.0e}"),
}


def onnx_file(network: str, folder: Path) -> Path:
    if zoo.is_file_name(network):
        return Path(network).resolve()
    if not (path := folder / f"{network}.onnx").exists():
        run_tenset(folder, "networks", network, "--output", path)
    return path


def measure(words: list[str], seed: int, folder: Path, has_openvino: bool) -> dict:
    """`words` are the network, and then any flags for tune."""
    model, library = onnx_file(words[0], folder), folder / "model.so"
    flags = [*words[1:], "--seed", seed, "--output", library]
    run = run_tenset(folder, "tune", "--network", model, *flags)
    result = run._asdict() | duel(model, [library], _DUEL_SECONDS, has_openvino)
    result |= {"peak_gflops": peak_gflops(default_threads()), "flops": direct_flops(model, library)}
    library.unlink()
    return result


def figures_of(run: dict) -> dict[str, float]:
    """Those that it has. Without trials there is no estimate."""
    ms, tuned = run["tenset_ms"][0], run["result"]
    figures = {
        "seconds": run["seconds"],
        "gb": run["memory_bytes"] / 1e9,
        "ms": ms,
        "error": run["tenset_error"],
        **{peer: ms / run[f"{peer}_ms"] for peer in _PEERS if f"{peer}_ms" in run},
    }
    if tuned["estimated_latency_ms"]:
        figures["estimate"] = tuned["estimated_latency_ms"] / tuned["latency_ms"] - 1
    if run.get("flops") and run["peak_gflops"]:
        figures["share"] = run["flops"] / (ms * 1e6) / run["peak_gflops"]
    return figures


def medians_of(runs: list[dict]) -> dict[str, float]:
    figures = [figures_of(run) for run in runs]
    names = set.intersection(*map(set, figures))
    return {name: statistics.median(each[name] for each in figures) for name in names}


def print_table(rows: dict[str, dict[str, float]]) -> None:
    columns = [name for name in _COLUMNS if any(name in row for row in rows.values())]
    means = {
        name: statistics.geometric_mean(row[name] for row in rows.values())
        for name in (*_PEERS, "share")
        if all(name in row for row in rows.values())
    }
    print("| network | " + " | ".join(_COLUMNS[name][0] for name in columns) + " |")
    print("|---|" + "--:|" * len(columns))
    for network, row in (rows | {"geometric mean": means}).items():
        cells = (_COLUMNS[name][1].format(row[name]) if name in row else "" for name in columns)
        print(f"| {network} | " + " | ".join(cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "networks",
        nargs="*",
        default=zoo.NAMES,
        help='default: the zoo; each may carry flags, as in "minilm.onnx --input-shape ids=1,128"',
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-openvino", action="store_true", help="which saves time")
    arguments = parser.parse_args()
    claim_process()
    folder = arguments.folder.resolve()
    results, runs = Results(folder), {network: [] for network in arguments.networks}
    for seed in range(arguments.seeds):
        for network, done in runs.items():
            once = partial(measure, shlex.split(network), seed, folder, not arguments.no_openvino)
            done.append(results.get(f"{network}, seed {seed}", once))

    rows = {Path(shlex.split(network)[0]).name: medians_of(runs[network]) for network in runs}
    print_table(rows)


if __name__ == "__main__":
    main()

"""Build graphs that are deep, wide or long, at one size and at ten times that, with no trials.

Time and memory must grow no faster than the graph. A second run in FOLDER does only the rest.
"""

import argparse
from functools import partial
from pathlib import Path

import graphs
import onnx
from commands import Results, run_tenset

SIZES = {
    graphs.nested_functions: 12,
    graphs.shared_values: 50,
    graphs.recurrence: 512,
    graphs.many_inputs: 600,
    graphs.shuffles: 30,
    graphs.shuffled_maps: 30,
    graphs.stacked_norms: 100,
    graphs.top_k: 150_000,
    graphs.running_sum: 160_000,
}


def measure(model: onnx.ModelProto, folder: Path) -> dict:
    onnx.save(model, folder / "model.onnx")
    flags = "--network", "model.onnx", "--n-trials", 0, "--output", "model.so"
    return run_tenset(folder, "tune", *flags)._asdict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    results = Results(folder)
    print("| graph | size | command | memory | latency | at ten times | memory | latency |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for make, size in SIZES.items():
        cells = [make.__name__.replace("_", " "), f"{size:,}"]
        for count in (size, 10 * size):
            run = results.get(f"{make.__name__} {count}", partial(measure, make(count), folder))
            ratio = run["result"]["latency_ms"] / run["result"]["onnxruntime_latency_ms"]
            cells += (
                f"{run['seconds']:.0f} s",
                f"{run['memory_bytes'] / 1e9:.1f} GB",
                f"{ratio:.2f}",
            )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

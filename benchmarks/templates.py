"""Template tuning: `xgb` against `random`, and the graph tuner against each kernel's own best.

It needs the `benchmarks` extra. A second run in FOLDER measures only what is missing.
"""

import argparse
import re
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from commands import Results, run_tenset
from duel import duel, relative_latencies
from networks import onnx_file

from tenset.backend.kernel import compile_kernel
from tenset.measure import timer
from tenset.measure.example import TOLERANCE
from tenset.records.tuning_log import read_tuning_log

# The data's shape, the weights', and the operator with its attributes.
KERNELS = {
    "conv2d": ((1, 128, 28, 28), (128, 128, 3, 3), "Conv", {"pads": [1, 1, 1, 1]}),
    "matmul": ((128, 768), (768, 768), "MatMul", {}),
}
SEARCHES = {
    "random, 400": ["--tuner", "random", "--n-trials", 400],
    "xgb, 100": ["--tuner", "xgb", "--n-trials", 100],
    "xgb from nothing, 100": ["--tuner", "xgb", "--n-trials", 100, "--cost-model", "random"],
}
_RETIMINGS = 100


def one_kernel(name: str, folder: Path) -> Path:
    shape, weights, operator, attributes = KERNELS[name]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, ["x", "w"], ["y"], **attributes)],
        name,
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(np.random.default_rng(0).random(weights, np.float32), "w")],
    )
    model = onnx.helper.make_model(
        graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


def search(model: Path, flags: list, seed: int, folder: Path) -> dict:
    return run_tenset(folder, "tune", "--network", model, *flags, "--seed", seed).result


def retimed(logs: list[Path]) -> dict:
    """The winner of each log's largest task, all timed in turns."""
    winners = []
    for log in map(read_tuning_log, logs):
        tasks = log.task_file.tasks
        position = max(range(len(tasks)), key=lambda each: tasks[each].graph.flops)
        variant, steps = log.best[position].program
        winners.append((tasks[position].variants[variant], steps))
    target, threads = log.task_file.target, log.task_file.cores
    graph, kernels = tasks[position].graph, [compile_kernel(*each, target) for each in winners]
    # In this process: between a worker's short calls, its threads may come to share one core.
    timer.begin_batch(graph, threads, max(each.kernel.scratch_bytes for each in kernels))
    for each in kernels:
        assert timer.check(graph, each) < TOLERANCE
    rounds = [
        [statistics.median(timer.time_runs(each.kernel.symbol, 0.005, 0)) for each in kernels]
        for _ in range(_RETIMINGS)
    ]
    return {"ms": (np.median(rounds, axis=0) * 1e3).tolist()}


def compare_tuners(results: Results, folder: Path, seeds: int) -> None:
    print("| best kernel, ms |", " | ".join(SEARCHES), "|\n|---|" + "--:|" * len(SEARCHES))
    for kernel in KERNELS:
        model = one_kernel(kernel, folder)
        runs = [
            results.get(
                f"{kernel}, {name}, seed {seed}", partial(search, model, flags, seed, folder)
            )
            for seed in range(seeds)
            for name, flags in SEARCHES.items()
        ]
        logs = [folder / run["log_file"] for run in runs]
        times = results.get(f"{kernel}, {seeds} seeds, timed again", partial(retimed, logs))["ms"]
        medians = np.median(np.reshape(times, (seeds, -1)), axis=0)
        print(f"| {kernel} |", " | ".join(f"{each:.3f}" for each in medians), "|")


def graph_tuned(network: str, solver: str, trials: int, folder: Path) -> dict:
    model, libraries = onnx_file(network, folder), [folder / "graph.so", folder / "own.so"]
    flags = ["--tuner", "xgb", "--graph-tuner", solver, "--n-trials", trials]
    run = run_tenset(folder, "tune", "--network", model, *flags, "--output", libraries[0])
    solving = re.findall(r"([\d.]+) s to solve", (folder / "messages.txt").read_text())[-1]
    run_tenset(folder, "tune", "--network", model, "--eval-only", "--output", libraries[1])
    times, (tuned, own) = duel(model, libraries[:1], 2), relative_latencies(libraries, 100)
    return {
        "solver": run.result["graph_tuner"],
        "seconds": run.seconds,
        "solver_seconds": float(solving),
        "onnxruntime": times["tenset_ms"][0] / times["onnxruntime_ms"],
        "own_best": tuned / own,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=1000, help="for each network")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    results = Results(folder)
    print("| network | solver | command | solving | over own best | over ONNX Runtime |")
    print("|---|---|--:|--:|--:|--:|")
    for network, solver in (("resnet_50", "dp"), ("densenet_121", "pbqp")):
        once = partial(graph_tuned, network, solver, arguments.trials, folder)
        row = results.get(f"{network}, {solver}, {arguments.trials} trials", once)
        print(
            f"| {network} | {row['solver']} | {row['seconds']:.0f} s "
            f"| {row['solver_seconds']:.1f} s | {row['own_best']:.2f} | {row['onnxruntime']:.2f} |"
        )
    print()
    compare_tuners(results, folder, arguments.seeds)


if __name__ == "__main__":
    main()

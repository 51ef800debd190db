"""What the peers share: the command line, FOLDER/result.json and the duel with ONNX Runtime.

It runs in each peer's own environment, so it does not import tenset.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

Inputs = dict[str, np.ndarray]


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="an ONNX file with fixed input shapes")
    parser.add_argument("folder", type=Path, help="takes result.json and the peer's log")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if (arguments.folder / "result.json").exists():
        parser.error(f"{arguments.folder} holds an earlier run; name a new folder")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    # Otherwise TVM's runtime takes half of the CPUs, here and in the workers.
    os.environ["TVM_NUM_THREADS"] = str(arguments.threads)
    return arguments


def batch_size(trials: int, tasks: int) -> int:
    """The first round, which is blind, takes half of the trials; the cost model picks the rest."""
    if trials < tasks:
        raise SystemExit(f"the network has {tasks} tasks; give at least as many --trials")
    return min(64, math.ceil(trials / tasks / 2))


class Result:
    """FOLDER/result.json, rewritten at each change. The search's clock starts when it is made."""

    def __init__(self, folder: Path, weights: Sequence[float]) -> None:
        self.path, self.weights = folder / "result.json", weights
        self.best_seconds = [math.inf] * len(weights)
        self.fields: dict = {"curve": [], "search_seconds": 0.0, "trials": 0}
        self.save(latency_seconds=None, onnxruntime_seconds=None, max_relative_error=None)
        self.start = time.perf_counter()

    def add_batch(self, task: int, trials: int, best_seconds: float) -> None:
        """`best_seconds` is infinite if no trial succeeded."""
        self.best_seconds[task] = min(self.best_seconds[task], best_seconds)
        estimate = float(np.dot(self.weights, self.best_seconds))
        seconds, total = time.perf_counter() - self.start, self.fields["trials"] + trials
        self.fields["curve"].append([seconds, total, estimate if estimate < math.inf else None])
        self.save(search_seconds=seconds, trials=total)
        print(
            f"{seconds:5.0f} s {total:5} trials  task {task:<3}{1e3 * estimate:9.2f} ms", flush=True
        )

    def save(self, **fields: float | None) -> None:
        self.fields |= fields
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self.fields))
        draft.replace(self.path)


def duel(
    arguments: argparse.Namespace, result: Result, run: Callable[[Inputs], list[np.ndarray]]
) -> None:
    """Check the compiled network against ONNX Runtime, and time the two in turns."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(str(arguments.model), options, ["CPUExecutionProvider"])
    random = np.random.default_rng(0)
    inputs = {
        port.name: random.standard_normal(port.shape, np.float32)
        if port.type == "tensor(float)"
        else random.integers(0, 2, port.shape, port.type.removeprefix("tensor(")[:-1])
        for port in session.get_inputs()
    }
    rivals = [lambda: run(inputs), lambda: session.run(None, inputs)]
    errors = [
        np.abs(actual - expected).max() / np.abs(expected).max()
        for actual, expected in zip(rivals[0](), rivals[1](), strict=True)
    ]
    samples: list[list[float]] = [[], []]
    for _ in range(9):
        for rival, seconds in zip(rivals, samples, strict=True):
            time.sleep(0.3)  # until the other's threads stop spinning
            rival()
            for _ in range(5):
                start = time.perf_counter()
                rival()
                seconds.append(time.perf_counter() - start)
    peer, reference = np.median(samples, axis=1).tolist()
    error = float(np.max(errors))
    result.save(latency_seconds=peer, onnxruntime_seconds=reference, max_relative_error=error)
    print(f"{1e3 * peer:.2f} ms, ONNX Runtime {1e3 * reference:.2f} ms, error {error:.1e}")

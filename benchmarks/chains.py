"""Kernels of several products, tuned with the chain rule and with rows alone, and timed in turns.

python -m benchmarks.chains [--trials N] [--threads N]
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import numpy as np

import tenset
from tenset.measure.timing import time_in_turns
from tenset.search.rules import RULES
from tests.search.chains import attention, batched, convolutions, perceptron

CHAINS = {
    "matmul, relu, matmul": partial(perceptron, (512,), 256, 1024, 256),
    "three matmuls": partial(perceptron, (1024,), 128, 256, 256, 64),
    "batched matmuls": partial(batched, 12, 128, 64, 128, 64),
    "3x3, 1x1 convolution": partial(convolutions, 56, 56, 64, (3, 64), (1, 256)),
    "depthwise, pointwise": partial(convolutions, 112, 112, 96, (3, 0), (1, 32)),
    "attention": partial(attention, 12, 512, 512, 64),
}


def tuned(task: tenset.Task, trials: int, threads: int | None) -> Callable[[], np.ndarray]:
    generator = np.random.default_rng(0)
    arrays = {
        name: generator.random(shape, np.float32) - 0.5 for name, shape in task.inputs.items()
    }
    weights = {name: arrays.pop(name) for name in task.inputs if name.startswith("w")}
    return partial(tenset.tune(task, trials, threads=threads).compile(weights), **arrays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    for name, build in CHAINS.items():
        task = build()
        chained = tuned(task, arguments.trials, arguments.threads)
        with patch.dict(RULES, clear=True):  # a task that no rule fits goes row by row
            by_rows = tuned(task, arguments.trials, arguments.threads)
        ours, theirs = map(statistics.median, time_in_turns([chained, by_rows]))
        print(
            f"{name}: {ours / theirs:.2f} of the rows rule's latency "
            f"({task.flops / ours / 1e9:.0f} GFLOPS against {task.flops / theirs / 1e9:.0f})",
            flush=True,
        )

"""Time exported libraries in turns with ONNX Runtime and OpenVINO, all on one ONNX file."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from tenset.measure.reference import example_inputs, open_reference, relative_error
from tenset.measure.timing import time_in_turns
from tenset.runtime.library import load, manifest_of


def duel(model: Path, libraries: Sequence[Path], seconds: float, has_openvino: bool = True) -> dict:
    """In a process of its own, so that no peer's threads outlive it. `seconds` is for each."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_duel, model, libraries, seconds, has_openvino).result()


def relative_latencies(libraries: Sequence[Path], turns: int) -> list[float]:
    """Each over the geometric mean of all. A duel's long turns leave about 5% of the host's drift
    between libraries. Here a turn is one run, compared with the others' in the same round."""
    loaded = [(load(path), manifest_of(path)) for path in libraries]
    first, manifest = loaded[0]
    inputs = example_inputs(first.inputs, None, 0, manifest.index_limits)
    generator, logarithms = np.random.default_rng(0), np.zeros((turns, len(loaded)))
    for row in logarithms:
        for number in generator.permutation(len(loaded)):
            library = loaded[number][0]
            library(*inputs)  # warms the caches, while the last library's threads go to sleep
            start = time.perf_counter()
            library(*inputs)
            row[number] = np.log(time.perf_counter() - start)
    typical = np.median(logarithms - logarithms.mean(axis=1, keepdims=True), axis=0)
    return np.exp(typical - typical.mean()).tolist()


def _duel(model: Path, paths: Sequence[Path], seconds: float, has_openvino: bool) -> dict:
    loaded = [(load(path), manifest_of(path)) for path in paths]
    first, manifest = loaded[0]
    inputs = example_inputs(first.inputs, None, 0, manifest.index_limits)
    named = {port.name: array for port, array in zip(first.inputs, inputs, strict=True)}
    rivals = [
        partial(open_reference(model, first.threads, str(model)), inputs),
        *([_openvino(model, named, first.threads)] if has_openvino else []),
        *(partial(library, *inputs) for library, _ in loaded),
    ]
    expected, *outputs = (rival() for rival in rivals)
    errors = [
        relative_error([each] if isinstance(each, np.ndarray) else each, expected)
        for each in outputs
    ]
    medians = [statistics.median(samples) * 1e3 for samples in time_in_turns(rivals, seconds)]
    return {
        "onnxruntime_ms": medians[0],
        "tenset_ms": medians[-len(paths) :],
        "tenset_error": max(errors[-len(paths) :]),
    } | ({"openvino_ms": medians[1], "openvino_error": errors[0]} if has_openvino else {})


def _openvino(path: Path, inputs: Mapping[str, np.ndarray], threads: int) -> Callable[[], object]:
    sys.modules["openvino_telemetry"] = None  # so OpenVINO falls back to a stub that sends nothing
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # its default is bfloat16 where the CPU has that
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

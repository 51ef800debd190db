"""ONNX Runtime and PyTorch on a kit's network, with the same weights. One that is missing, fails
or gives another answer is left out, which is no failure of ours."""

import importlib.util
import json
import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .accuracy import relative_error
from .job import Job
from .report import one_line
from .weights import Arrays, tensor_of

WEIGHTS_FILE = "weights.bin"
_FATAL_ONLY = 4

Run = Callable[[], Sequence]
Forms = Callable[[int], Mapping[str, Run]]  # the ways in which a peer runs on so many threads


@dataclass(frozen=True)
class Network:
    name: str
    folder: Path  # in the kit
    scratch: Path
    arrays: Arrays
    seeded: Sequence[dict]
    values: np.ndarray
    feed: Mapping[str, np.ndarray]
    expected: Sequence[np.ndarray]


class Rival(NamedTuple):
    run: Run
    version: str
    form: str
    error: float


def _onnxruntime(network: Network) -> Forms:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the call below comes too late for its start-up
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    model = shutil.copyfile(network.folder / "model.onnx", network.scratch / "model.onnx")
    network.values.tofile(network.scratch / WEIGHTS_FILE)

    def forms(threads: int) -> dict[str, Run]:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
        session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
        return {"all optimizations": partial(session.run, None, network.feed)}

    return forms


def torch_graph_of(network: Network) -> tuple[dict, dict[str, np.ndarray]]:
    """With its weights."""
    graph = json.loads((network.folder / "torch.json").read_text())
    weights = {name: network.arrays.get(digest) for name, digest in graph["stored"].items()}
    return graph, weights | {x["name"]: tensor_of(x, network.values) for x in network.seeded}


def _torch(network: Network) -> Forms:
    import torch

    from .torch_network import torch_forms

    found = torch_forms(*torch_graph_of(network), network.feed)

    def forms(threads: int) -> dict[str, Run]:
        torch.set_num_threads(threads)
        return found

    return forms


PEERS = {"onnxruntime": _onnxruntime, "torch": _torch}  # by their modules


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(peer) is not None


class Peers:
    def __init__(self, job: Job, network: Network) -> None:
        self._job, self._network = job, network
        self._forms: dict[str, Forms | None] = dict.fromkeys(job.peers)

    def on(self, threads: int) -> dict[str, Rival]:
        """Each in its fastest form that is right."""
        rivals = {}
        for peer in list(self._forms):
            try:
                forms = self._forms[peer] = self._forms[peer] or PEERS[peer](self._network)
                rivals[peer] = self._fastest(peer, forms(threads))
            except Exception as error:
                self._job.report.skip(f"{peer} on {self._network.name}: {one_line(error)}")
                del self._forms[peer]
        return rivals

    def _fastest(self, peer: str, forms: Mapping[str, Run]) -> Rival:
        version, expected = str(importlib.import_module(peer).__version__), self._network.expected
        rivals = [
            Rival(run, version, form, relative_error([*map(np.asarray, run())], expected))
            for form, run in forms.items()
        ]
        tolerance = self._job.contents["tolerances"]["network"]
        if not (right := [each for each in rivals if each.error <= tolerance]):
            raise ValueError(f"its error is {rivals[0].error:.1e}")
        return min(right, key=_least_seconds) if len(right) > 1 else right[0]


def _least_seconds(rival: Rival) -> float:
    times = [time.perf_counter()]
    while len(times) < 3 or times[-1] - times[0] < 0.1:
        rival.run()
        times.append(time.perf_counter())
    return float(np.diff(times).min())

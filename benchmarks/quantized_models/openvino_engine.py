"""OpenVINO behind the interface of the other engines, at its settings for the least latency."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.published_models.engines import Feed, Step


class OpenVinoEngine:
    """What it returns is its own memory, which the next run writes over."""

    def __init__(self, network: Path, threads: int, settings: Mapping[str, object]) -> None:
        sys.modules["openvino_telemetry"] = None  # so it falls back to a stub that sends nothing
        import openvino

        self._core, self._network = openvino.Core(), network
        self._settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "f32",  # its default is bfloat16 where the CPU has that
            "KV_CACHE_PRECISION": "f32",
            **settings,
        }
        self._requests: dict[tuple[str, ...], Any] = {}

    def run(self, feed: Feed, wanted: Sequence[str]) -> list[np.ndarray]:
        return _infer(self._request({}), feed, wanted)

    def start(self, ties: Mapping[str, str], initial: Feed) -> Step:
        """The tied values stay inside it, as in the models that Optimum Intel exports."""
        import openvino

        request = self._request(ties)
        by_state = {
            tied + output: initial[tied] for output, tied in ties.items()
        }  # as it names them
        for state in request.query_state():
            state.state = openvino.Tensor(by_state[state.name])
        return partial(_infer, request)

    def _request(self, ties: Mapping[str, str]) -> Any:
        from openvino.passes import MakeStateful, Manager

        key = tuple(ties)
        if key not in self._requests:
            model = self._core.read_model(self._network)
            if ties:
                passes = Manager()
                passes.register_pass(MakeStateful({tied: output for output, tied in ties.items()}))
                passes.run_passes(model)
            compiled = self._core.compile_model(model, "CPU", self._settings)
            self._requests[key] = compiled.create_infer_request()
        return self._requests[key]


def _infer(request: Any, feed: Feed, wanted: Sequence[str]) -> list[np.ndarray]:
    outputs = request.infer(dict(feed), share_inputs=True, share_outputs=True)
    return [outputs[name] for name in wanted]

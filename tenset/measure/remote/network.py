"""Run an exported library through an agent."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenset.measure.remote.agent import Agent, Request
from tenset.measure.timing import PROFILED_RUNS, WANTED_RUNS
from tenset.runtime.library import manifest_of
from tenset.runtime.ports import bind, conform

_LIBRARY, _FIRST_PORT = 1, 2
_RUN_SECONDS = 3600
_LEAST_RUNS = 6
_WARM_UP_SECONDS = 0.05


class AgentRun(NamedTuple):
    outputs: list[np.ndarray]
    samples: list[float]  # seconds
    profiles: list[list[float]]  # the seconds of each call, in some runs


def run_network(
    agent: Agent,
    library: Path,
    inputs: Sequence[np.ndarray],
    threads: int,
    seconds: tuple[float, float] | None,
) -> AgentRun:
    """`seconds` are the least and the most to time it for. With None it runs once, untimed."""
    manifest = manifest_of(library)
    agent.open(_LIBRARY, "tenset_run", library.read_bytes())
    outputs = [np.empty(port.shape, port.storage) for port in manifest.outputs]
    arrays = [*map(conform, manifest.inputs, bind(manifest.inputs, inputs, {})), *outputs]
    ports = range(_FIRST_PORT, _FIRST_PORT + len(arrays))
    for slot, array in zip(ports, arrays, strict=True):
        agent.store(slot, array)

    def run(runs: float, calls: int = 0) -> np.ndarray:
        words = [_LIBRARY, threads, int(runs), calls, *ports]
        reply = agent.ask(Request.TIME_NETWORK, words, seconds=_RUN_SECONDS)
        return np.frombuffer(reply, np.float64).reshape(-1, 1 + calls)

    run(1)
    outputs = [*map(agent.fetch, ports[len(manifest.inputs) :], outputs)]
    if not seconds:
        return AgentRun(outputs, [], [])
    once = run(2).min()
    warm_up = int(_WARM_UP_SECONDS / once) + 1
    runs = max(np.clip(WANTED_RUNS * once, *seconds) / once, _LEAST_RUNS)
    samples = run(warm_up + runs)[warm_up:, 0]
    profiles = run(min(PROFILED_RUNS, runs), len(manifest.calls))[:, 1:]
    return AgentRun(outputs, samples.tolist(), profiles.tolist())

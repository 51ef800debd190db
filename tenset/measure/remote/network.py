"""Run an exported library through an agent."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenset.measure.remote.agent import Agent, Request
from tenset.measure.timing import PROFILED_RUNS, WANTED_RUNS
from tenset.runtime.library import builds_of
from tenset.runtime.manifest import Manifest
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
    manifest = max(builds_of(library), key=lambda build: len(build.calls))  # it may choose any
    agent.open(_LIBRARY, "tenset_run", library.read_bytes())
    inputs = [*map(conform, manifest.inputs, bind(manifest.inputs, inputs, {}))]
    ports = range(_FIRST_PORT, _FIRST_PORT + len(inputs) + len(manifest.outputs) + manifest.is_open)
    for slot, array in zip(ports, inputs, strict=False):
        agent.store(slot, array)
    shapes = [port.shape for port in manifest.outputs]
    if manifest.is_open:  # its last port has the dimensions of the others
        sizes, shapes = _shapes(agent, manifest, inputs, threads)
        agent.store(ports[-1], sizes)
    outputs = [
        np.empty(shape, p.storage) for shape, p in zip(shapes, manifest.outputs, strict=True)
    ]
    for slot, array in zip(ports[len(inputs) :], outputs, strict=False):
        agent.fill(slot, array.nbytes)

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


def _shapes(
    agent: Agent, manifest: Manifest, inputs: Sequence[np.ndarray], threads: int
) -> tuple[np.ndarray, list[tuple[int, ...]]]:
    """All ports' dimensions in a row, and the outputs' shapes. The agent has the inputs."""
    known = [size for array in inputs for size in array.shape]
    unknown = [0 for port in manifest.outputs for _ in port.shape]
    counts = len(inputs), len(inputs) + len(manifest.outputs)
    slots = range(_FIRST_PORT, _FIRST_PORT + len(inputs))
    words = [_LIBRARY, threads, *counts, *slots, *known, *unknown]
    sizes = np.frombuffer(agent.ask(Request.FIND_SHAPES, words, seconds=_RUN_SECONDS), "<i8")
    found = iter(sizes[len(known) :].tolist())
    return sizes, [tuple(islice(found, len(port.shape))) for port in manifest.outputs]

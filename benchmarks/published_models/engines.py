"""A library and a session of ONNX Runtime behind one interface, so a task is written once."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

import tenset
from tenset.frontend.onnx_runtime import open_session

Feed = Mapping[str, np.ndarray]
Step = Callable[[Feed, Sequence[str]], list[np.ndarray]]  # gives the outputs with these names


class Engine(Protocol):
    run: Step

    def start(self, ties: Mapping[str, str], initial: Feed) -> Step:
        """A new stream, in which each output in `ties` is the next step's input."""


class TensetEngine:
    def __init__(self, library: Path, threads: int) -> None:
        self._model = tenset.load(library, threads)
        self._outputs = [name for name, _, _ in self._model.outputs]
        self._states: dict[tuple[str, ...], object] = {}
        self.run = _by_name(self._model, self._outputs)

    def start(self, ties: Mapping[str, str], initial: Feed) -> Step:
        key = tuple(ties)
        if key not in self._states:  # kept, as a server would, so its memory is reused
            self._states[key] = self._model.state(ties, initial)
        self._states[key].reset(initial)
        return _by_name(self._states[key], [name for name in self._outputs if name not in ties])


class OnnxRuntimeEngine:
    """It is asked only for the outputs that the task reads, while a library returns them all."""

    def __init__(self, network: Path, threads: int) -> None:
        self.session = open_session(network, threads)

    def run(self, feed: Feed, wanted: Sequence[str]) -> list[np.ndarray]:
        return self.session.run(wanted, feed)

    def start(self, ties: Mapping[str, str], initial: Feed) -> Step:
        state = dict(initial)

        def step(feed: Feed, wanted: Sequence[str]) -> list[np.ndarray]:
            outputs = self.run({**feed, **state}, [*wanted, *ties])
            state.update(zip(ties.values(), outputs[len(wanted) :], strict=True))
            return outputs[: len(wanted)]

        return step


def _by_name(function: Callable, names: Sequence[str]) -> Step:
    places = {name: place for place, name in enumerate(names)}

    def step(feed: Feed, wanted: Sequence[str]) -> list[np.ndarray]:
        outputs = function(feed)
        return [outputs] if len(places) == 1 else [outputs[places[name]] for name in wanted]

    return step

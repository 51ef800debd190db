"""Outputs that stay in the library, to be inputs of the next step: a cache, or a hidden state.
driver/state.c is its twin."""

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .arguments import Signature
from .errors import TensetError
from .fixed_calls import FixedCalls
from .held import HeldArrays, HeldByDriver
from .ports import conform
from .ties import resolve_ties, starting_shape

if TYPE_CHECKING:
    from .library import Library


class State:
    """Call it for one step, as its library is called, but with only the inputs that are not tied.

    It returns the outputs that are not tied. A step that fails changes nothing.
    """

    def __init__(
        self, library: "Library", ties: Mapping[str, str] | None, initial: Mapping[str, Any] | None
    ) -> None:
        manifest = library._manifest
        numbers = resolve_ties(manifest, ties)
        self._library, self._manifest, self._lock = library, manifest, threading.Lock()
        self._tied = {manifest.inputs[at].name: at for at in numbers.values()}
        self.ties = {manifest.outputs[a].name: manifest.inputs[b].name for a, b in numbers.items()}
        self.inputs = tuple(port for port in manifest.inputs if port.name not in self._tied)
        self.outputs = tuple(port for port in manifest.outputs if port.name not in self.ties)
        self._bind = Signature(self.inputs, manifest.input_values, [*self._tied]).bind
        self._held: HeldArrays | HeldByDriver = (
            HeldArrays(library._calls, manifest, numbers)
            if isinstance(library._calls, FixedCalls)
            else HeldByDriver(
                library._code.functions, library._path, manifest, library._random, numbers
            )
        )
        self._run = library._placed(self._held.run)
        self._initial = self._checked(initial)
        self._unset: list[str] = []  # whose shapes wait for the first step's inputs
        self.reset()

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        values, out = self._bind(inputs, named)
        with self._lock:
            if self._unset or self._manifest.is_for_gpu:  # whose state must stay on the host
                values = [*map(conform, self.inputs, values)]
            if self._unset:
                for name, zeros in self._zeros(self._unset, values).items():
                    self._held.put(self._tied[name], zeros)
            outputs = self._run(values, out, self._library._threads())
            self._unset = []
        return outputs[0] if len(outputs) == 1 else outputs

    def reset(self, initial: Mapping[str, Any] | None = None) -> None:
        """Starts again, from `initial` if it is given, and else as this state first did."""
        arrays = self._initial if initial is None else self._checked(initial)
        with self._lock:
            self._unset = list(self._tied)
            self._held.clear()
            for name, array in arrays.items():
                self._held.put(self._tied[name], array)
                self._unset.remove(name)

    def __getitem__(self, name: str) -> np.ndarray:
        """A copy of the value that a tied input has in the next step."""
        number = self._number_of(name)
        with self._lock:
            return self._zeros([name], ())[name] if name in self._unset else self._held.get(number)

    def __contains__(self, name: object) -> bool:
        return name in self._tied

    def keys(self) -> list[str]:
        """The tied inputs, so that `dict(state)` is a copy of them all."""
        return list(self._tied)

    def __repr__(self) -> str:
        return f"<tenset state of {', '.join(map(repr, self._tied)) or 'nothing'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes its own way from the same values."""
        with self._lock:
            values = {
                name: self._held.get(at)
                for name, at in self._tied.items()
                if name not in self._unset
            }
        return _restored, (self._library, self.ties, self._initial, values)

    def _number_of(self, name: str) -> int:
        if name not in self._tied:
            listed = ", ".join(map(repr, self._tied)) or "none"
            raise TensetError(f"{name!r} is not a tied input; this state has {listed}")
        return self._tied[name]

    def _checked(self, initial: Any) -> dict[str, np.ndarray]:
        """Copies, as the caller may change its arrays."""
        if not isinstance(initial, Mapping | None):
            raise TensetError("`initial` is not a dict; pass {'input': array, ...}")
        return {
            name: conform(self._manifest.inputs[self._number_of(name)], value).copy()
            for name, value in (initial or {}).items()
        }

    def _zeros(self, names: Sequence[str], values: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        given = [(port, value.shape) for port, value in zip(self.inputs, values, strict=False)]
        ports = [self._manifest.inputs[self._tied[name]] for name in names]
        return {
            port.name: np.zeros(starting_shape(self._manifest, port, given), port.storage)
            for port in ports
        }


def _restored(
    library: "Library", ties: Mapping[str, str], initial: Mapping, values: Mapping
) -> State:
    """Pickles name this function."""
    state = State(library, ties, initial)
    state.reset(values)
    return state

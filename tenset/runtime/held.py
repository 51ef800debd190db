"""Where a state keeps its values: in arrays for a fixed network, and else in the driver's hands."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import Arrays
from .fixed_calls import FixedCalls
from .heap import copy_to_heap, free, view_of
from .keys import Random
from .manifest import Manifest
from .open_calls import OpenCalls

Ties = Mapping[int, int]  # the number of an input, by that of an output


class HeldArrays:
    """Each tied output's array becomes its input's."""

    def __init__(self, calls: FixedCalls, manifest: Manifest, ties: Ties) -> None:
        self._calls, self._ports, self._ties = calls, manifest.outputs, ties
        self._given = [at for at in range(len(manifest.inputs)) if at not in ties.values()]
        self._returned = [at for at in range(len(manifest.outputs)) if at not in ties]
        self._arrays = Arrays(
            [manifest.inputs[at] for at in self._given],
            [manifest.outputs[at] for at in self._returned],
        )
        self._inputs: list[Any] = [None] * len(manifest.inputs)

    def put(self, number: int, array: np.ndarray) -> None:
        self._inputs[number] = array  # nothing writes to it

    def get(self, number: int) -> np.ndarray:
        return self._inputs[number].copy()

    def clear(self) -> None:
        self._inputs = [None] * len(self._inputs)

    def run(self, values: Sequence[Any], out: Any, threads: int) -> list[np.ndarray]:
        inputs = self._inputs.copy()
        for at, value in zip(self._given, values, strict=True):
            inputs[at] = value
        if out is not None:
            given = iter(self._arrays.given_outputs(out, *self._arrays.located(values)))
            out = [
                np.empty(port.shape, port.storage) if at in self._ties else next(given)
                for at, port in enumerate(self._ports)
            ]
        outputs = self._calls.run(inputs, out, threads)
        for output, number in self._ties.items():
            self._inputs[number] = outputs[output]
        return [outputs[at] for at in self._returned]


class _Tie(ctypes.Structure):
    """As driver/driver.h has it."""

    _fields_ = (
        ("input", ctypes.c_int64),
        ("data", ctypes.c_void_p),
        ("spare", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("spare_bytes", ctypes.c_size_t),
        ("room", ctypes.c_int64),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


def _empty(*ties: _Tie) -> None:
    for tie in ties:
        addresses = tie.data, tie.spare
        tie.data, tie.spare, tie.bytes, tie.spare_bytes = None, None, 0, 0
        for address in addresses:
            free(address)


class HeldByDriver:
    """A cache lies with room to grow, and a step touches none of the values from Python."""

    def __init__(
        self, functions: ctypes.CDLL, path: Path, manifest: Manifest, random: Random, ties: Ties
    ) -> None:
        self._manifest, count = manifest, len(manifest.inputs)
        self._ties = {
            number: _Tie(number, shape=(ctypes.c_int64 * len(manifest.inputs[number].shape))())
            for number in ties.values()
        }
        weakref.finalize(self, _empty, *self._ties.values()).atexit = False
        by_port = self._ties | {count + at: self._ties[number] for at, number in ties.items()}
        self._table = (ctypes.c_void_p * (count + len(manifest.outputs)))()
        for port, tie in by_port.items():
            self._table[port] = ctypes.addressof(tie)
        table = ctypes.addressof(self._table)
        self.run = OpenCalls(functions, path, manifest, random, table, by_port).run

    def put(self, number: int, array: np.ndarray) -> None:
        _empty(tie := self._ties[number])
        if array.size:
            tie.data, tie.bytes = copy_to_heap(array), array.nbytes
        for axis, size in enumerate(array.shape):
            tie.shape[axis] = size
        if (growing := self._growing_axis(number)) is not None:
            tie.room = array.shape[growing]

    def get(self, number: int) -> np.ndarray:
        tie, port = self._ties[number], self._manifest.inputs[number]
        shape, growing = tie.shape[: len(port.shape)], self._growing_axis(number)
        if 0 in shape:
            return np.zeros(shape, port.storage)
        whole = tuple(tie.room if axis == growing else size for axis, size in enumerate(shape))
        inside: Any = (*map(slice, shape), ...)
        return view_of(tie.data, whole, port.storage)[inside].copy()

    def clear(self) -> None:
        _empty(*self._ties.values())

    def _growing_axis(self, number: int) -> int | None:
        return self._manifest.growing_axes.get(self._manifest.inputs[number].name)

"""Calls of a library with open sizes or control flow, through `tenset_call` of driver/driver.h.

A call is one record of 64-bit words: the options, each port's address, and all ports' dimensions.
Its outputs are made in the shapes that they last had for such inputs. Where that guess turns out
wrong, the driver corrects the record, and gives memory of its own for an output that is larger.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .arrays import Arrays, Makers, shape_of
from .errors import driver_error
from .heap import adopted
from .keys import Random
from .manifest import Manifest

_RUN_INTO, _RUN, _KNOWN_SHAPES, _ALL_SHAPES = range(4)
_OPTION_WORDS = 6
_MOST_GUESSES = 1024
_Observer = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)

Shapes = Sequence[tuple[int, ...]]


class _Guess(NamedTuple):
    output_shapes: Shapes
    sizes: bytes  # the record's dimensions
    makers: Makers


def _shrunk(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Its first elements, in no more memory than they need."""
    if not array.flags.owndata:
        return array.reshape(-1)[: math.prod(shape)].reshape(shape).copy()
    array.resize(shape, refcheck=False)
    return array


class OpenCalls:
    def __init__(
        self,
        functions: ctypes.CDLL,
        path: Path,
        manifest: Manifest,
        random: Random,
        state: int = 0,
        tied: Collection[int] = (),
    ) -> None:
        """`state` is the address of a state's ties, and `tied` has the numbers of their ports, for
        which a call takes and returns nothing."""
        self._path, self._random, self._state = path, random, state
        ports, count = manifest.inputs + manifest.outputs, len(manifest.inputs)
        inputs = [port for at, port in enumerate(ports[:count]) if at not in tied]
        outputs = [port for at, port in enumerate(ports[count:], count) if at not in tied]
        self._arrays = Arrays(inputs, outputs)
        self._ranks = [len(port.shape) for port in inputs + outputs]
        self._unknown = [(0,) * len(port.shape) for port in outputs]
        ends = [0, *accumulate(self._ranks)][len(inputs) :]
        self._output_parts = [*map(slice, ends, ends[1:])]

        def words(counts: Sequence[int]) -> str:
            return "".join(f"{8 * n}x" if at in tied else f"{n}Q" for at, n in enumerate(counts))

        self._head = struct.Struct(f"{_OPTION_WORDS}Q" + words([1] * len(ports)))
        self._sizes = struct.Struct(words([len(port.shape) for port in ports]))
        self._new_record = (ctypes.c_char * (self._head.size + self._sizes.size)).from_buffer_copy
        self._guesses: dict[Shapes, _Guess] = {}  # by the inputs' shapes
        self._observer = 0
        self._call = functions.tenset_call
        self._call.restype = ctypes.c_char_p

    def run(
        self, values: Sequence[Any], out: Any, threads: int, seconds: int = 0
    ) -> list[np.ndarray]:
        """`seconds` is 0, or the address for each call's time."""
        inputs, addresses = self._arrays.located(values)
        if out is not None:
            outputs = self._arrays.given_outputs(out, inputs, addresses)
            sizes = self._packed(inputs, outputs, [*map(shape_of, outputs)])
            self._send(_RUN_INTO, threads, seconds, addresses, sizes)
            return outputs
        if (guess := self._guesses.get(shapes := tuple(map(shape_of, inputs)))) is None:
            guess = self._remember(shapes, self._ask(_KNOWN_SHAPES, 1, inputs, addresses))
        outputs = self._arrays.new_outputs(guess.makers, addresses)
        if answer := self._send(_RUN, threads, seconds, addresses, guess.sizes):
            true_shapes = self._remember(shapes, self._guess_in(answer)).output_shapes
            places = self._head.unpack_from(answer)[_OPTION_WORDS:]
            for at, shape in enumerate(true_shapes):
                if (address := places[len(inputs) + at]) != addresses[len(inputs) + at]:
                    outputs[at] = adopted(address, shape, outputs[at].dtype)
                elif shape != outputs[at].shape:
                    outputs[at] = _shrunk(outputs[at], shape)
        return outputs

    def output_shapes(self, values: Sequence[Any], threads: int) -> list[tuple[int, ...]]:
        return list(self._ask(_ALL_SHAPES, threads, *self._arrays.located(values)).output_shapes)

    def trace(
        self, values: Sequence[Any], threads: int, observe: Callable[[int, int], None]
    ) -> list[np.ndarray]:
        """Only for an object that no other thread uses."""
        raised: list[BaseException] = []

        def guarded(address: int, nbytes: int) -> bool:
            try:
                observe(address, nbytes)
            except BaseException as error:  # ctypes would print it, and go on
                raised.append(error)
            return bool(raised)

        observer = _Observer(guarded)
        self._observer = ctypes.cast(observer, ctypes.c_void_p).value or 0
        try:
            return self.run(values, None, threads)
        finally:
            self._observer = 0
            if raised:
                raise raised[0] from None

    def _send(
        self, purpose: int, threads: int, seconds: int, addresses: Sequence[int], sizes: bytes
    ) -> bytes | None:
        """The record, if the driver changed it."""
        random, state, observer = self._random.address, self._state, self._observer
        sent = (
            self._head.pack(purpose, threads, seconds, random, state, observer, *addresses) + sizes
        )
        if problem := self._call(record := self._new_record(sent)):
            raise driver_error(self._path, problem)
        return None if (answer := record.raw) == sent else answer

    def _packed(
        self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], output_shapes: Shapes
    ) -> bytes:
        """The driver checks all but the ranks."""
        shapes = [*map(shape_of, inputs), *output_shapes]
        if [*map(len, shapes)] != self._ranks:
            self._arrays.check_shapes(inputs, outputs)
        return self._sizes.pack(*chain(*shapes))

    def _ask(
        self, purpose: int, threads: int, inputs: Sequence[np.ndarray], addresses: Sequence[int]
    ) -> _Guess:
        """A dimension that is not known yet is 0."""
        sizes = self._packed(inputs, (), zeros := self._unknown)
        answer = self._send(purpose, threads, 0, [*addresses, *[0] * len(zeros)], sizes)
        return (
            self._guess_in(answer) if answer else _Guess(zeros, sizes, self._arrays.makers(zeros))
        )

    def _guess_in(self, record: bytes) -> _Guess:
        numbers = self._sizes.unpack(sizes := record[self._head.size :])
        shapes = [numbers[part] for part in self._output_parts]
        return _Guess(shapes, sizes, self._arrays.makers(shapes))

    def _remember(self, shapes: Shapes, guess: _Guess) -> _Guess:
        if len(self._guesses) >= _MOST_GUESSES:
            self._guesses.clear()
        self._guesses[shapes] = guess
        return guess

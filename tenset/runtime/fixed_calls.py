"""Calls of a library whose sizes are all fixed. Every release has written `tenset_run` so."""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import Arrays, shape_of
from .errors import driver_error
from .manifest import Manifest


class FixedCalls:
    def __init__(self, functions: ctypes.CDLL, path: Path, manifest: Manifest) -> None:
        self._path, self._arrays = path, Arrays(manifest.inputs, manifest.outputs)
        self._input_shapes = [port.shape for port in manifest.inputs]
        self._output_shapes = [port.shape for port in manifest.outputs]
        self._makers = self._arrays.makers(self._output_shapes)
        self._pack = struct.Struct(f"{len(manifest.inputs) + len(manifest.outputs)}Q").pack
        self._run = functions.tenset_run
        self._run.argtypes = (ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)
        self._run.restype = ctypes.c_char_p

    def run(
        self, values: Sequence[Any], out: Any, threads: int, seconds: int = 0
    ) -> list[np.ndarray]:
        """`seconds` is 0, or the address for each call's time."""
        inputs, addresses = self._located(values)
        if out is None:
            outputs = self._arrays.new_outputs(self._makers, addresses)
        else:
            outputs = self._arrays.given_outputs(out, inputs, addresses)
            if [*map(shape_of, outputs)] != self._output_shapes:
                self._arrays.check_shapes((), outputs)
        if problem := self._run(self._pack(*addresses), threads, seconds):
            raise driver_error(self._path, problem)
        return outputs

    def output_shapes(self, values: Sequence[Any], threads: int) -> list[tuple[int, ...]]:
        self._located(values)
        return list(self._output_shapes)

    def _located(self, values: Sequence[Any]) -> tuple[Sequence[np.ndarray], list[int]]:
        inputs, addresses = self._arrays.located(values)
        if [*map(shape_of, inputs)] != self._input_shapes:
            self._arrays.check_shapes(inputs)
        return inputs, addresses

"""Calls of a library for a GPU. Its driver takes addresses in either memory."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import check_output
from .device_arrays import DeviceArray, DeviceMemory, Located, is_on_gpu, located
from .errors import TensetError, driver_error
from .fixed_calls import FixedCalls
from .manifest import Manifest
from .ports import Port, conform


class GpuCalls(FixedCalls):
    def __init__(self, code: Any, path: Path, manifest: Manifest) -> None:
        super().__init__(code.functions, path, manifest)
        self._memory = DeviceMemory(code)

    def run(self, values: Sequence[Any], out: Any, threads: int, seconds: int = 0) -> list[Any]:
        """If any input is on the GPU, new outputs are too."""
        outputs = [] if out is None else list(out) if isinstance(out, list | tuple) else [out]
        if not any(map(is_on_gpu, (*values, *outputs))):
            return super().run(values, out, threads, seconds)
        ports = self._arrays.outputs
        if out is None:
            outputs = [DeviceArray(self._memory, port) for port in ports]
        elif len(outputs) != len(ports):
            raise self._arrays.wrong_count(outputs)
        read = [*map(_input, self._arrays.inputs, values)]
        written = [*map(_output, ports, outputs)]
        for a, b in combinations(written, 2):
            if max(a.address, b.address) < min(a.address + a.nbytes, b.address + b.nbytes):
                raise TensetError("two arrays in out share memory; pass separate ones")
        addresses = self._pack(*(each.address for each in read + written))
        if problem := self._run(addresses, threads, seconds):
            raise driver_error(self._path, problem)
        return outputs

    def output_shapes(self, values: Sequence[Any], threads: int) -> list[tuple[int, ...]]:
        for port, value in zip(self._arrays.inputs, values, strict=True):
            _input(port, value)
        return list(self._output_shapes)


def _on_host(array: np.ndarray) -> Located:
    return Located(array.ctypes.data, array.nbytes, array)


def _input(port: Port, value: Any) -> Located:
    if is_on_gpu(value):
        return located(port, value, f"input {port.name!r}")
    return _on_host(conform(port, value))


def _output(port: Port, value: Any) -> Located:
    if is_on_gpu(value):
        return located(port, value, f"the array for output {port.name!r}")
    check_output(port, value)
    return _on_host(value)

"""From the arguments of a call to arrays and their addresses. Each line here costs every call."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .errors import TensetError
from .ports import Port, bind, conform, describe, fits

_DAMAGED_WEIGHTS = b"has damaged weights"  # as driver/run.c says it
# A third of the time of `array.ctypes.data`. It takes only what is contiguous and writable.
_view: Any = (ctypes.c_char * 0).from_buffer
_address_of = ctypes.addressof


def failure(path: Path, problem: bytes) -> TensetError:
    """For what the driver returned."""
    name = f"{path}: " * problem.startswith(_DAMAGED_WEIGHTS)
    return TensetError(name + problem.decode(errors="replace"))


class Signature:
    def __init__(
        self, ports: Sequence[Port], input_values: Mapping[str, float], tied: Sequence[str] = ()
    ) -> None:
        self._ports, self._input_values, self._tied = ports, input_values, tied
        self._names = [port.name for port in ports]

    def bind(self, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[Sequence, Any]:
        """A value for each port, and the argument `out` or None."""
        names, out = self._names, None
        feed: Mapping[str, Any] = {}
        if len(positional) == 1 and isinstance(positional[0], Mapping):
            feed, positional = positional[0], ()
        if "out" in named and ("out" in feed or "out" not in names[len(positional) :]):
            out = (named := dict(named)).pop("out")
        if feed and named:
            if twice := [name for name in named if name in feed]:
                raise TensetError(f"input {twice[0]!r} is given twice; give it once")
            feed = {**feed, **named}
        named = feed or named
        if not named and len(positional) == len(names):
            return positional, out
        if not positional and len(named) == len(names) and all(map(named.__contains__, names)):
            return [named[name] for name in names], out
        rest = {name: value for name, value in named.items() if self._is_open(name, value)}
        return bind(self._ports, positional, rest), out

    def _is_open(self, name: str, value: Any) -> bool:
        """Not for an input whose value was compiled in, which must then be that."""
        if name in self._tied:
            raise TensetError(
                f"input {name!r} is tied, so the state holds it; leave it out, or pass it to reset"
            )
        if name not in self._input_values:
            return True
        fixed = self._input_values[name]
        if not _is_same(value, fixed):
            raise TensetError(
                f"input {name!r} was fixed at {fixed} by --input-value; "
                "pass that or leave it out, or tune again without the flag"
            )
        return False


def _is_same(value: Any, fixed: float) -> bool:
    """0.1 is the same as its float32, and NaN as NaN."""
    try:
        given = np.asarray(value).item()
    except (TypeError, ValueError):
        return False
    if given == fixed or not (isinstance(fixed, float) and isinstance(given, float)):
        return bool(given == fixed)
    with np.errstate(over="ignore"):
        rounded = [float(kind(given)) for kind in (np.float32, np.float16)]
    return bool(np.isnan([given, fixed]).all()) or fixed in rounded


class Arrays:
    """Finds and makes the arrays of some inputs and outputs."""

    def __init__(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._input_types = [port.storage for port in inputs]
        self._output_types = [port.storage for port in outputs]

    def located(self, values: Sequence[Any]) -> tuple[list[np.ndarray], list[int]]:
        """The inputs and their addresses. Their shapes may still be wrong."""
        arrays, addresses = list(values), []
        for at, dtype in enumerate(self._input_types):
            array = arrays[at]
            try:
                is_ready = type(array) is np.ndarray and array.dtype == dtype
                address = _address_of(_view(array)) if is_ready else 0
            except TypeError:
                address = 0
            if not address or address % dtype.itemsize:
                array = arrays[at] = conform(self.inputs[at], array)
                address = array.ctypes.data
            addresses.append(address)
        return arrays, addresses

    def check_shapes(self, arrays: Sequence[np.ndarray]) -> None:
        for port, array in zip(self.inputs, arrays, strict=True):
            conform(port, array)

    def new_outputs(
        self, shapes: Sequence[tuple[int, ...]], addresses: list[int]
    ) -> list[np.ndarray]:
        """Adds their addresses."""
        try:
            outputs = [*map(np.empty, shapes, self._output_types)]
        except (MemoryError, ValueError) as error:
            raise TensetError(
                "there is no memory for the network's outputs; use smaller inputs, or free some"
            ) from error
        addresses += map(_address_of, map(_view, outputs))
        return outputs

    def given_outputs(
        self, out: Any, inputs: Sequence[np.ndarray], addresses: list[int]
    ) -> list[np.ndarray]:
        """Adds their addresses. Their open dimensions may still be wrong."""
        outputs = list(out) if isinstance(out, list | tuple) else [out]
        if len(outputs) != len(self.outputs):
            raise TensetError(
                f"out has {len(outputs)} arrays; pass one for each of {describe(self.outputs)}"
            )
        for port, dtype, array in zip(self.outputs, self._output_types, outputs, strict=True):
            if problem := _unfit(port, dtype, array):
                raise TensetError(
                    f"the array for output {port.name!r} {problem}; pass a contiguous, writable "
                    f"{dtype} array in the shape that output_shapes gives"
                )
            addresses.append(_address_of(_view(array.view(dtype))))
        self._check_apart([*inputs, *outputs], addresses)
        return outputs

    def _check_apart(self, arrays: Sequence[np.ndarray], addresses: Sequence[int]) -> None:
        """Only inputs may share memory."""
        first_output, ends = len(self.inputs), [(0, 0), (0, 0)]  # the farthest input, and output
        for at in sorted(range(len(arrays)), key=addresses.__getitem__):
            if nbytes := arrays[at].nbytes:
                is_output = at >= first_output
                end, other = max(ends) if is_output else ends[1]
                if addresses[at] < end:
                    ports = [*self.inputs, *self.outputs]
                    first, second = sorted((at, other))
                    role = "input" if first < first_output else "output"
                    raise TensetError(
                        f"the array for output {ports[second].name!r} shares memory with "
                        f"{role} {ports[first].name!r}; pass a separate array"
                    )
                ends[is_output] = max(ends[is_output], (addresses[at] + nbytes, at))


def _unfit(port: Port, dtype: np.dtype, array: Any) -> str:
    if not isinstance(array, np.ndarray):
        return f"is a {type(array).__name__}"
    if array.dtype != dtype and not (array.dtype.name == port.dtype and array.dtype.isnative):
        return f"has type {array.dtype}"
    if not fits(port, array.shape):
        return f"has shape {array.shape}, not {port.shape}"
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned):
        return "is not contiguous" if flags.aligned else "is not aligned to its elements"
    return "" if flags.writeable else "is read-only"

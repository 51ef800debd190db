"""The arrays of a call, and their addresses. Each line here costs every call, so all arrays are
first tried at once, and only looked at one by one if that fails."""

import ctypes
import math
from collections.abc import Callable, Sequence
from operator import add, attrgetter, le
from typing import Any

import numpy as np

from .errors import TensetError
from .ports import Port, conform, describe, fits
from .spare import Spares, maker

# A third of the time of `array.ctypes.data`. It takes only what is contiguous and writable.
_view: Any = (ctypes.c_char * 0).from_buffer
_address_of = ctypes.addressof
_dtype_of, _bytes_of, shape_of = map(attrgetter, ("dtype", "nbytes", "shape"))
_LARGEST_ELEMENT_BYTES = 8

Makers = Sequence[Callable[[], np.ndarray]]  # one for each output


def _quick_addresses(values: Sequence[Any], dtypes: list[np.dtype]) -> list[int] | None:
    """If all are arrays of these types, contiguous, aligned and writable."""
    try:
        if [*map(_dtype_of, values)] != dtypes:
            return None
        addresses = [*map(_address_of, map(_view, values))]
    except (AttributeError, TypeError, ValueError):
        return None
    return None if math.gcd(*addresses) % _LARGEST_ELEMENT_BYTES else addresses


class Arrays:
    """Finds and makes the arrays of some inputs and outputs. Their shapes are for the caller."""

    def __init__(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._input_types = [port.storage for port in inputs]
        self._output_types = [port.storage for port in outputs]
        self._spares: Spares = {}

    def located(self, values: Sequence[Any]) -> tuple[Sequence[np.ndarray], list[int]]:
        """The inputs and their addresses."""
        if (addresses := _quick_addresses(values, self._input_types)) is not None:
            return values, addresses
        arrays, addresses = list(values), []
        for at, dtype in enumerate(self._input_types):
            if not (address := _quick_addresses(arrays[at : at + 1], [dtype])):
                arrays[at] = conform(self.inputs[at], arrays[at])
            addresses += address or [arrays[at].ctypes.data]
        return arrays, addresses

    def makers(self, shapes: Sequence[tuple[int, ...]]) -> Makers:
        return [maker(self._spares, at, x, self._output_types[at]) for at, x in enumerate(shapes)]

    def new_outputs(self, makers: Makers, addresses: list[int]) -> list[np.ndarray]:
        """Adds their addresses."""
        try:
            outputs = [make() for make in makers]
        except (MemoryError, ValueError) as error:
            raise TensetError(
                "there is no memory for the network's outputs; use smaller inputs, or free some"
            ) from error
        self._spares.clear()  # or one large call would keep its memory through all small ones
        addresses += map(_address_of, map(_view, outputs))
        return outputs

    def given_outputs(
        self, out: Any, inputs: Sequence[np.ndarray], addresses: list[int]
    ) -> list[np.ndarray]:
        """Adds their addresses."""
        outputs = list(out) if isinstance(out, (list, tuple)) else [out]
        if len(outputs) != len(self.outputs):
            raise self.wrong_count(outputs)
        if (found := _quick_addresses(outputs, self._output_types)) is None:
            self.check_shapes((), outputs)
            found = [array.ctypes.data for array in outputs]
        addresses += found
        arrays = [*inputs, *outputs]
        ends = sorted(map(add, addresses, map(_bytes_of, arrays)))
        if not all(map(le, ends, sorted(addresses)[1:])):
            self._check_apart(arrays, addresses)
        return outputs

    def wrong_count(self, outputs: Sequence[Any]) -> TensetError:
        return TensetError(
            f"out has {len(outputs)} of {len(self.outputs)} arrays; "
            f"pass a list with one for each of {describe(self.outputs)}"
        )

    def check_shapes(self, inputs: Sequence[np.ndarray], outputs: Sequence[Any] = ()) -> None:
        """And all else about each array. An open dimension may have any size."""
        for port, array in zip(self.inputs, inputs, strict=False):
            conform(port, array)
        for port, array in zip(self.outputs, outputs, strict=False):
            check_output(port, array)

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


def check_output(port: Port, array: Any) -> None:
    if problem := _unfit(port, array):
        raise TensetError(
            f"the array for output {port.name!r} {problem}; pass a contiguous, writable "
            f"{port.storage} array in the shape that output_shapes gives"
        )


def _unfit(port: Port, array: Any) -> str:
    if not isinstance(array, np.ndarray):
        return f"is a {type(array).__name__}"
    if array.dtype != port.storage and not (
        array.dtype.name == port.dtype and array.dtype.isnative
    ):
        return f"has type {array.dtype}"
    if not fits(port, array.shape):
        return f"has shape {array.shape}, not {port.shape}"
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned):
        return "is not contiguous" if flags.aligned else "is not aligned to its elements"
    return "" if flags.writeable else "is read-only"

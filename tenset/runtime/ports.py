"""Check a caller's arrays against a network's ports."""

from collections.abc import Mapping, Sequence
from itertools import filterfalse
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .errors import TensetError


class Port(NamedTuple):
    """An input or output of a network, as its ONNX file has it."""

    name: str
    shape: tuple[Any, ...]  # an open dimension is a name in a library, and a Size in a Network
    dtype: str

    @property
    def storage(self) -> np.dtype:
        """The type of its arrays. NumPy has no bfloat16, so those hold the bits as uint16."""
        return np.dtype("uint16" if self.dtype == "bfloat16" else self.dtype)


def describe(ports: Sequence[Port]) -> str:
    return ", ".join(f"{port.name!r} {port.dtype}{list(port.shape)}" for port in ports)


def bind(ports: Sequence[Port], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """One value for each port, in the ports' order."""
    if not named and len(positional) == len(ports):
        return list(positional)
    names = [port.name for port in ports]
    given, rest = names[: len(positional)], names[len(positional) :]
    if len(positional) > len(ports):
        problem = f"got {len(positional)} inputs"
    elif unknown := [*filterfalse(set(names).__contains__, named)]:
        problem = f"there is no input {unknown[0]!r}"
    elif twice := [name for name in given if name in named]:
        problem = f"input {twice[0]!r} is given twice"
    elif missing := [name for name in rest if name not in named]:
        problem = f"input {missing[0]!r} is missing"
    else:
        return [*positional, *(named[name] for name in rest)]
    raise TensetError(f"{problem}; it takes {describe(ports) or 'none'}")


def fits(port: Port, shape: tuple[int, ...]) -> bool:
    """Whether the rank and the fixed dimensions are the port's."""
    return shape == port.shape or (
        len(shape) == len(port.shape)
        and all(
            a == b or not isinstance(b, Integral) for a, b in zip(shape, port.shape, strict=True)
        )
    )


def conform(port: Port, value: Any) -> np.ndarray:
    """The value as kernels need it. Its layout may be copied, but no type is ever converted."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TensetError(
            f"input {port.name!r} is not an array; pass {describe([port])}"
        ) from error
    if array.dtype == object and hasattr(value, "__dlpack__") and array is not value:
        raise TensetError(
            f"input {port.name!r} is a {type(value).__name__}, which NumPy cannot read; "
            "pass a NumPy array"
        )
    if not fits(port, array.shape):
        raise TensetError(
            f"input {port.name!r} has shape {array.shape}; it was built for {port.shape}"
        )
    if array.dtype != port.storage:
        if array.dtype.name != port.dtype or not array.dtype.isnative:
            advice = f"convert it with .astype({port.dtype!r})"
            if port.storage.name != port.dtype:
                advice = f"pass its bits as {port.storage}, or an array of ml_dtypes.{port.dtype}"
            elif port.storage.kind in "iu" and port.storage.itemsize < 4:  # such as pixels
                limits = np.iinfo(port.storage)
                advice = (
                    f"scale it to whole numbers from {limits.min} to {limits.max}, and {advice}"
                )
            raise TensetError(
                f"input {port.name!r} has type {array.dtype}, not {port.dtype}; {advice}"
            )
        array = array.view(port.storage)  # it is one of ml_dtypes
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")

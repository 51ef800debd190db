"""Which outputs of a network become which of its inputs, and in what shapes those start."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .errors import TensetError
from .manifest import Manifest
from .ports import Port, describe

_PAST_WORDS = ("past_key_values", "past")  # for "present" in an output's name


def resolve_ties(manifest: Manifest, ties: Any) -> dict[int, int]:
    """The number of an input, by that of an output."""
    inputs = {port.name: at for at, port in enumerate(manifest.inputs)}
    outputs = {port.name: at for at, port in enumerate(manifest.outputs)}
    if ties is None and not (ties := default_ties(manifest)):
        raise TensetError(
            "no output 'present...' has an input 'past...'; name what to tie, as in "
            f"state({{'output': 'input'}}); the outputs are {_listed(outputs)}, and the inputs "
            f"{_listed(inputs)}"
        )
    if not isinstance(ties, Mapping) or not all(isinstance(each, str) for each in ties.values()):
        raise TensetError("the ties are not a dict of names; pass {'output': 'input', ...}")
    numbers: dict[int, int] = {}
    for output, name in ties.items():
        if not (output in outputs and name in inputs) and output in inputs and name in outputs:
            output, name = name, output
        for each, role, known in ((output, "output", outputs), (name, "input", inputs)):
            if each not in known:
                raise TensetError(f"there is no {role} {each!r} to tie; it has {_listed(known)}")
        if outputs[output] in numbers or inputs[name] in numbers.values():
            twice = f"output {output!r}" if outputs[output] in numbers else f"input {name!r}"
            raise TensetError(f"{twice} is tied twice; tie it once")
        _check_alike(manifest.outputs[outputs[output]], manifest.inputs[inputs[name]])
        numbers[outputs[output]] = inputs[name]
    return numbers


def _listed(names: Mapping[str, int]) -> str:
    return ", ".join(map(repr, names)) or "none"


def default_ties(manifest: Manifest) -> dict[str, str]:
    """The name of an input, by that of an output."""
    inputs, outputs = ([port.name for port in x] for x in (manifest.inputs, manifest.outputs))
    pairs = (
        (output, re.sub("presents?", word, output, count=1))
        for output in outputs
        for word in _PAST_WORDS
    )
    return {output: name for output, name in pairs if name != output and name in inputs}


def _check_alike(output: Port, port: Port) -> None:
    clashes = (
        a != b and isinstance(a, int) and isinstance(b, int) and 0 not in output.shape
        for a, b in zip(output.shape, port.shape, strict=False)
    )
    if output.dtype != port.dtype or len(output.shape) != len(port.shape) or any(clashes):
        raise TensetError(
            f"output {describe([output])} cannot become input {describe([port])}; "
            "tie only those of one type and shape"
        )


def starts_empty(manifest: Manifest, port: Port, axis: int) -> bool:
    if isinstance(label := port.shape[axis], int):
        return False
    # A dimension that has no name is called after its input, which may be "past..." too.
    is_past = "past" in label.lower() and not re.search(r"\[\d+\]$", label)
    return axis == manifest.growing_axes.get(port.name) or is_past


def starting_shape(
    manifest: Manifest, port: Port, given: Sequence[tuple[Port, tuple[int, ...]]]
) -> tuple[int, ...]:
    """A cache is empty. Another open dimension is that of the same name among the `given` inputs,
    and else their batch."""
    named = {
        label: size
        for other, shape in reversed(given)
        for label, size in zip(other.shape, shape, strict=False)
    }
    batch = next((shape[0] for _, shape in given if shape), 1)

    def start(axis: int, label: int | str) -> int:
        if isinstance(label, int):
            return label
        low, high = manifest.ranges[port.name][axis]
        if starts_empty(manifest, port, axis):
            if low:
                raise TensetError(
                    f"input {port.name!r} cannot start empty, as the library was built for "
                    f"{low}..{high} on axis {axis}; give it in `initial`, or tune again from 0"
                )
            return 0
        return named.get(label, min(max(batch, low), high))

    return tuple(start(axis, label) for axis, label in enumerate(port.shape))

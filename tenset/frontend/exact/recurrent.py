"""An LSTM with 8-bit weights. It quantizes its whole input once, and its state at each step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tenset.frontend.exact.arithmetic import Call
from tenset.frontend.exact.products import dynamic_product

_ACTIVATIONS: dict[bytes, Callable[[np.ndarray], np.ndarray]] = {
    b"relu": lambda x: np.maximum(x, 0),
    b"sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    b"tanh": np.tanh,
}


def _lstm(call: Call) -> tuple[np.ndarray, ...]:
    sides = [_one_direction(call, side) for side in range(len(call.inputs[1]))]
    outputs, hiddens, cells = zip(*sides, strict=True)
    return np.stack(outputs, 1), np.stack(hiddens), np.stack(cells)


def _one_direction(call: Call, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, lengths, attributes = call.inputs[0], call.inputs[4], call.attributes
    steps, batch, width = len(x), x.shape[1], attributes["hidden_size"]

    def own(at: int, *shape: int) -> np.ndarray:
        given = call.inputs[at]
        return np.zeros(shape, np.float32) if given is None else given[side].reshape(shape)

    def product(values: np.ndarray, weight: int, scale: int) -> np.ndarray:
        return dynamic_product(
            call, values, *(np.asarray(call.inputs[at][side]) for at in (weight, scale, scale + 1))
        )

    names = attributes.get("activations", [])[3 * side :][:3] or [b"sigmoid", b"tanh", b"tanh"]
    if not {name.lower() for name in names} <= _ACTIVATIONS.keys():
        raise NotImplementedError
    gate, candidate, squash = (_ACTIVATIONS[name.lower()] for name in names)
    limit = attributes.get("clip", np.inf)
    lengths = np.full(batch, steps) if lengths is None else lengths
    is_reversed = side or attributes.get("direction") == b"reverse"
    hidden, cell, peepholes = own(5, batch, width), own(6, batch, width), own(7, 3, width)
    projected = product(x[: lengths.max(initial=0)], 1, 8) + own(3, 2, 4 * width).sum(0)
    y, last = np.zeros((steps, batch, width), np.float32), np.zeros((batch, width), np.float32)
    for step in range(len(projected)):
        going = np.flatnonzero(step < lengths)
        times = lengths[going] - 1 - step if is_reversed else step
        i, o, f, c = np.split(projected[times, going] + product(hidden, 2, 10)[going], 4, -1)
        i = gate(np.clip(i + peepholes[0] * cell[going], -limit, limit))
        f = gate(np.clip(f + peepholes[2] * cell[going], -limit, limit))
        f = 1 - i if attributes.get("input_forget") else f
        new = f * cell[going] + i * candidate(np.clip(c, -limit, limit))
        o = gate(np.clip(o + peepholes[1] * new, -limit, limit))
        # A row that has ended is zeros from then on, and so has no say in the others' scale.
        hidden, cell = np.zeros_like(last), cell.copy()
        cell[going] = new
        y[times, going] = last[going] = hidden[going] = o * squash(new)
    return y, last, cell * (lengths > 0)[:, None]


OPERATORS: dict[str, Callable[[Call], Any]] = {"DynamicQuantizeLSTM": _lstm}

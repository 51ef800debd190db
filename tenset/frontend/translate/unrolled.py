"""RNN, GRU and LSTM of fixed sizes and default settings, step by step.

Released logs name these graphs, so they must not change. `recurrent` is their general twin.
"""

from collections.abc import Callable
from functools import partial

from tenset.frontend.builder import Builder
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.elementwise import add, mul, tanh
from tenset.frontend.translate.matmul import matmul
from tenset.frontend.translate.movement import concatenate
from tenset.frontend.translate.site import Site
from tenset.program.expression import apply

sigmoid = partial(apply, "sigmoid")
# From one step's projected input, the recurrent weights and bias, and the state, to the next state.
Cell = Callable[[Site, Tensor, Tensor, Tensor, list[Tensor]], list[Tensor]]


def _affine(builder: Builder, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return builder.map("bias", add, matmul(builder, x, weight.transpose((1, 0))), bias)


def _gates(x: Tensor, count: int, axis: int = 1) -> list[Tensor]:
    size = x.shape[axis] // count
    return [x.slice(axis, range(n * size, (n + 1) * size)) for n in range(count)]


def _rnn(site: Site, x: Tensor, weight: Tensor, bias: Tensor, state: list[Tensor]) -> list[Tensor]:
    hidden = _affine(site.builder, state[0], weight, bias)
    return [site.builder.map("rnn", lambda a, b: tanh(a + b), x, hidden)]


def _gru(site: Site, x: Tensor, weight: Tensor, bias: Tensor, state: list[Tensor]) -> list[Tensor]:
    builder, (h,), inputs = site.builder, state, _gates(x, 3)
    weights, biases = _gates(weight, 3, 0), _gates(bias, 3, 0)
    update, reset = (
        builder.map(
            "gate",
            lambda a, b: sigmoid(a + b),
            inputs[n],
            _affine(builder, h, weights[n], biases[n]),
        )
        for n in (0, 1)
    )
    if site.attribute("linear_before_reset", 0):
        recalled = builder.map("reset", mul, reset, _affine(builder, h, weights[2], biases[2]))
    else:
        recalled = _affine(builder, builder.map("reset", mul, reset, h), weights[2], biases[2])
    return [
        builder.map(
            "gru",
            lambda z, a, b, old: (1 - z) * tanh(a + b) + z * old,
            update,
            inputs[2],
            recalled,
            h,
        )
    ]


def _lstm(site: Site, x: Tensor, weight: Tensor, bias: Tensor, state: list[Tensor]) -> list[Tensor]:
    builder = site.builder
    enter, leave, keep, new = _gates(
        builder.map("gates", add, x, _affine(builder, state[0], weight, bias)), 4
    )
    cell = builder.map(
        "cell",
        lambda i, f, g, c: add(mul(sigmoid(f), c), mul(sigmoid(i), tanh(g))),
        enter,
        keep,
        new,
        state[1],
    )
    return [builder.map("lstm", lambda o, c: mul(sigmoid(o), tanh(c)), leave, cell), cell]


_CELLS: dict[str, Cell] = {"GRU": _gru, "LSTM": _lstm, "RNN": _rnn}


def unrolled(site: Site) -> list[Tensor]:
    builder, batch_first = site.builder, site.attribute("layout", 0)
    swap, cell = (1, 0, 2) if batch_first else (0, 1, 2), _CELLS[site.node.op_type]
    x, (directions, gates, hidden) = site[0].transpose(swap), site[2].shape
    steps, batch, _ = x.shape
    zero = builder.constant(0, x.dtype)
    biases = site.optional(3) or zero.broadcast((directions, 2 * gates))
    initial = [
        given.transpose(swap)
        if (given := site.optional(number))
        else zero.broadcast((directions, batch, hidden))
        for number in ((5, 6) if cell is _lstm else (5,))
    ]
    outputs, finals = [], []
    for direction in range(directions):
        input_weight, weight, both, *state = (
            _row(tensor, direction) for tensor in (site[1], site[2], biases, *initial)
        )
        input_bias, bias = _gates(both, 2, 0)
        projected = _affine(builder, x, input_weight, input_bias)
        backwards = direction or site.attribute("direction", "forward") == "reverse"
        by_step = {}
        for step in range(steps)[:: -1 if backwards else 1]:
            state = cell(site, _row(projected, step), weight, bias, state)
            by_step[step] = state[0]
        outputs.append(_stack(builder, [by_step[step] for step in range(steps)]))
        finals.append(state)
    # Stored as [step, batch, direction, hidden], which is how exporters go on to read it.
    joined = concatenate(builder, outputs, 2).reshape((steps, batch, directions, hidden))
    return [
        joined.transpose((1, 0, 2, 3) if batch_first else (0, 2, 1, 3)),
        *(_stack(builder, list(ends)).transpose(swap) for ends in zip(*finals, strict=True)),
    ]


def _row(x: Tensor, number: int) -> Tensor:
    return x.slice(0, range(x.shape[0])[number : number + 1]).reshape(x.shape[1:])


def _stack(builder: Builder, rows: list[Tensor]) -> Tensor:
    return concatenate(builder, [row.reshape((1, *row.shape)) for row in rows], 0)

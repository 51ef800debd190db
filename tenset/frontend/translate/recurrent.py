"""RNN, GRU and LSTM: one product for all of the input, and then a loop of a turn for each step.

Where the standard leaves room, such as in what a clip applies to, they follow ONNX Runtime.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tenset.frontend.builder import Builder, Element
from tenset.frontend.facts import current, require, require_equal
from tenset.frontend.loops import Turn, loop
from tenset.frontend.tensor import Shape, Tensor, of_size
from tenset.frontend.translate.containers import row_of, stacked, zeros
from tenset.frontend.translate.elementwise import add, clamp, exp, less, maximum, mul, select, tanh
from tenset.frontend.translate.matmul import matmul
from tenset.frontend.translate.movement import concatenate
from tenset.frontend.translate.site import Site, Translator
from tenset.frontend.translate.unrolled import unrolled
from tenset.program.dtype import INT32
from tenset.program.expression import Expression, apply, cast
from tenset.program.size import below, is_open

Step = Callable[[Tensor, list[Tensor], Tensor | None], list[Tensor]]
# For weights that are not floats: the product by one, from its input's number and the direction's.
Product = Callable[[int, int], Callable[[Tensor], Tensor]]
# Each step that is unrolled is a few more tasks to tune.
_SHORT, _LONGEST_UNROLLED = 8, 1024
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Element, tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (0, 0)),
    "elu": (lambda x, alpha: select(less(x, 0), apply("expm1", x) * alpha, x), (1,)),
    "hardsigmoid": (lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: select(less(x, 0), x * alpha, x), (0.01,)),
    "relu": (lambda x: maximum(x, 0), ()),
    "scaledtanh": (lambda x, alpha, beta: tanh(x * beta) * alpha, (0, 0)),
    "sigmoid": (partial(apply, "sigmoid"), ()),
    "softplus": (lambda x: add(maximum(x, 0), apply("log1p", exp(apply("abs", x) * -1))), ()),
    "softsign": (lambda x: x / (apply("abs", x) + 1), ()),
    "tanh": (tanh, ()),
    "thresholdedrelu": (lambda x, alpha: select(less(alpha, x), x, 0), (0,)),
}


@dataclass(frozen=True)
class _Cell:
    """One direction's. A step takes its projected input and the state, and gives the next state."""

    site: Site
    recalls: Sequence[Callable[[Tensor], Tensor]]  # a step's products, each of a hidden state
    bias: Tensor | None  # the recurrent one, unless it is in the projection
    peepholes: Tensor | None
    activations: Sequence[Element]

    def _gate(self, number: int, x: Expression) -> Expression:
        limit = self.site.attribute("clip", None)
        return self.activations[number](clamp(x, -limit, limit) if limit else x)

    def _next(
        self, name: str, formula: Element, old: Tensor, mask: Tensor | None, *operands: Tensor
    ) -> Tensor:
        """`formula` takes `old` too. A row that has ended keeps that."""
        if not mask:
            return self.site.builder.map(name, formula, old, *operands)
        return self.site.builder.map(
            name, lambda is_on, *x: select(is_on, formula(*x), x[0]), mask, old, *operands
        )

    def rnn(self, x: Tensor, state: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        def hidden(_: Expression, a: Expression, b: Expression) -> Expression:
            return self._gate(0, add(a, b))

        return [self._next("next_hidden", hidden, state[0], mask, x, self.recalls[0](state[0]))]

    def gru(self, x: Tensor, state: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        builder, (h,), size = self.site.builder, state, state[0].shape[1]
        if self.site.attribute("linear_before_reset", 0):
            recalled = self.recalls[0](h)
            recalled = builder.map("bias", add, recalled, self.bias) if self.bias else recalled

            def from_sums(old: Expression, *sums: Expression) -> Expression:
                update, reset = (self._gate(0, add(sums[n], sums[3 + n])) for n in (0, 1))
                return _blend(update, old, self._gate(1, add(sums[2], mul(reset, sums[5]))))

            sums = [*_parts(x, 3), *_parts(recalled, 3)]
            return [self._next("next_hidden", from_sums, h, mask, *sums)]

        def hidden(old: Expression, update: Expression, *sums: Expression) -> Expression:
            return _blend(update, old, self._gate(1, add(*sums)))

        pair = x.part(1, 0, 2 * size), self.recalls[0](h)
        update, reset = _parts(
            builder.map("gates", lambda a, b: self._gate(0, add(a, b)), *pair), 2
        )
        recalled = self.recalls[1](builder.map("reset", mul, reset, h))
        return [self._next("next_hidden", hidden, h, mask, update, _parts(x, 3)[2], recalled)]

    def lstm(self, x: Tensor, state: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        sums = self.site.builder.map("gates", add, x, self.recalls[0](state[0]))
        enter, leave, keep, new = _parts(sums, 4)
        peepholes = _parts(self.peepholes, 3) if self.peepholes else []

        def gate(total: Expression, c: Expression, peephole: Sequence[Expression]) -> Expression:
            return self._gate(0, add(total, mul(c, peephole[0])) if peephole else total)

        def cell(
            c: Expression, i: Expression, f: Expression, g: Expression, *p: Expression
        ) -> Expression:
            entering = gate(i, c, p[:1])
            kept = 1 - entering if self.site.attribute("input_forget", 0) else gate(f, c, p[1:])
            return add(mul(kept, c), mul(entering, self._gate(1, g)))

        def hidden(_: Expression, o: Expression, c: Expression, *p: Expression) -> Expression:
            return mul(gate(o, c, p), self.activations[2](c))

        c = self._next("next_cell", cell, state[1], mask, enter, keep, new, *peepholes[::2])
        return [self._next("next_hidden", hidden, state[0], mask, leave, c, *peepholes[1:2]), c]


def _blend(update: Expression, old: Expression, new: Expression) -> Expression:
    return add(mul(1 - update, new), mul(update, old))


def _parts(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [x.part(x.rank - 1, at * size, size) for at in range(count)]


def _apart(builder: Builder, x: Tensor) -> Tensor:
    """A part of a weight as a weight of its own, so that both directions are one task."""
    return builder.copy(x) if x.is_constant and not x.is_contiguous else x


def _activation_names(site: Site, directions: int) -> list[str]:
    defaults = _DEFAULTS[site.node.op_type]
    names = [name.decode().lower() for name in site.attribute("activations", [])] or defaults
    names = (names * directions if names == defaults else names)[: len(defaults) * directions]
    if len(names) < len(defaults) * directions or not set(names) <= set(_ACTIVATIONS):
        raise ValueError(f"it cannot have the activations {', '.join(names)}")
    return names


def _activations(site: Site, names: Sequence[str]) -> Iterator[Element]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    given = [iter(site.attribute(f"activation_{name}", [])) for name in ("alpha", "beta")]
    for name in names:
        function, defaults = _ACTIVATIONS[name]
        settings = [*map(next, given, defaults)]
        yield lambda x, function=function, settings=settings: function(x, *settings)


def _checked_shapes(site: Site, directions: int) -> tuple[int, int, int]:
    """The steps, the batch and the hidden size."""
    if (site[0].rank, site[2].rank) != (3, 3):
        raise ValueError("its input and its weights must have three axes")
    swap = (1, 0, 2) if site.attribute("layout", 0) else (0, 1, 2)
    steps, batch, width = (site[0].shape[axis] for axis in swap)
    hidden = site.attribute("hidden_size", site[2].shape[2])
    gates = _GATES[site.node.op_type] * hidden
    state = tuple((directions, batch, hidden)[axis] for axis in swap)
    shapes: dict[str, Shape] = {
        "W": (directions, gates, width),
        "R": (directions, gates, hidden),
        "B": (directions, 2 * gates),
        "sequence_lens": (batch,),
        "initial_h": state,
        "initial_c": state,
        "P": (directions, 3 * hidden),
    }
    for number, (name, shape) in enumerate(shapes.items(), 1):
        if x := site.optional(number):
            why = f"its input {name} is {list(x.shape)}, not {list(shape)}"
            require(x.rank == len(shape), why)
            for own, size in zip(x.shape, shape, strict=True):
                require_equal(own, size, why)
    return steps, batch, hidden


def _lengths(site: Site, steps: int) -> Tensor | None:
    """As a column. None where all rows are known to be whole."""
    builder, lengths = site.builder, site.optional(4)
    if not lengths or not lengths.size or set(builder.known(lengths) or ()) == {steps}:
        return None
    outside = builder.map(
        "outside",
        lambda n: cast(apply("or", less(n, 0), less(of_size(steps, n.dtype), n)), INT32),
        lengths,
    )
    why = "a length in sequence_lens is negative, or more than the steps"
    require(not (outside.is_constant and np.any(outside.value)), why)
    named = "".join(f", from input {name!r}" for name in builder.inputs_behind(lengths))
    builder.require_zero(outside, f"{builder.scope.facts.where}: {why}{named}")
    return lengths.along(0, 2)


def run_steps(
    builder: Builder,
    step: Step,
    x: Tensor,
    state: list[Tensor],
    lengths: Tensor | None,
    is_backward: bool,
    longest_unrolled: int,
) -> tuple[Tensor, list[Tensor]]:
    """Each step's hidden state, and the last state. Backwards, a short row waits for its end."""
    steps = x.shape[0]

    def turn(number: int, carried: list[Tensor]) -> Turn:
        at = steps - 1 - number if is_backward else number
        mask = lengths and builder.map("mask", lambda n: less(of_size(at, n.dtype), n), lengths)
        following = step(row_of(x, at), carried, mask)
        return Turn(following, following[:1])

    if is_open(steps) or steps > longest_unrolled:
        first = [replace(each, declared=each.dtype) for each in state]  # halves are not rounded
        state, (hidden,) = loop(builder, steps, first, turn)
    else:
        rows = []
        for number in range(steps):
            state = list(turn(number, state).carried)
            rows.append(state[0])
        hidden = stacked(builder, tuple(rows)).items
    return hidden.part(0, steps - 1, steps, -1) if is_backward else hidden, state


def recurrent_layer(
    site: Site,
    longest_unrolled: int = _SHORT,
    product: Product | None = None,
    run: Callable[..., tuple[Tensor, list[Tensor]]] = run_steps,
) -> list[Tensor]:
    builder, kind = site.builder, site.node.op_type
    if not (backwards := _BACKWARDS.get(direction := site.attribute("direction", "forward"))):
        raise ValueError(f"its direction is {direction}")
    steps, batch, size = _checked_shapes(site, directions := len(backwards))
    names, lengths = _activation_names(site, directions), _lengths(site, steps)
    is_fixed = not is_open(*(n for x in site.inputs if isinstance(x, Tensor) for n in x.shape))
    is_usual = names == _DEFAULTS[kind] * directions and not (
        lengths or site.optional(7) or product
    )
    is_usual &= not (site.attribute("clip", None) or site.attribute("input_forget", 0))
    if is_fixed and is_usual and 0 < steps <= longest_unrolled and batch:
        return unrolled(site)
    swap = (1, 0, 2) if site.attribute("layout", 0) else (0, 1, 2)
    x, activations = site[0].transpose(swap), _activations(site, names)
    blank = zeros(builder, (directions, batch, size), x)
    given = [site.optional(number) for number in ((5, 6) if kind == "LSTM" else (5,))]
    initial = [each.transpose(swap) if each else blank for each in given]
    outputs, finals = [], []
    for at, is_backward in enumerate(backwards if steps and batch else ()):
        own = [next(activations) for _ in _DEFAULTS[kind]]
        projected, cell = _direction(site, x, at, own, product)
        step, state = getattr(cell, kind.lower()), [row_of(each, at) for each in initial]
        longest = longest_unrolled if is_fixed else 1
        hidden, state = run(builder, step, projected, state, lengths, is_backward, longest)
        outputs.append(hidden.reshape((steps, batch, 1, size)))
        finals.append(state)
    if not outputs:
        whole, ends = zeros(builder, (steps, batch, directions, size), x), [blank] * len(initial)
    else:  # stored as exporters go on to read it
        whole = concatenate(builder, outputs, 2)
        ends = [stacked(builder, each).items for each in zip(*finals, strict=True)]
        whole, ends = _cleared(builder, whole, ends, lengths)
    order = (1, 0, 2, 3) if site.attribute("layout", 0) else (0, 2, 1, 3)
    return [whole.transpose(order), *(each.transpose(swap) for each in ends)]


def _product_by(builder: Builder, weight: Tensor) -> Callable[[Tensor], Tensor]:
    return partial(matmul, builder, b=_apart(builder, weight).transpose((1, 0)))


def _direction(
    site: Site, x: Tensor, at: int, activations: list[Element], product: Product | None
) -> tuple[Tensor, _Cell]:
    """The projected input, with all of the biases that can be in it, and the cell."""
    builder, biases, peepholes, late_bias = site.builder, site.optional(3), site.optional(7), None
    projected = (product(1, at) if product else _product_by(builder, row_of(site[1], at)))(x)
    if biases:
        bias, second = (_apart(builder, each) for each in _parts(row_of(biases, at), 2))
        if site.attribute("linear_before_reset", 0):
            late_bias = second
        else:
            bias = builder.map("bias", add, bias, second)
        projected = builder.map("bias", add, projected, bias)
    own = peepholes and _apart(builder, row_of(peepholes, at))
    if product:
        return projected, _Cell(site, [product(2, at)], late_bias, own, activations)
    weights, size = [row_of(site[2], at)], site[2].shape[2]
    if site.node.op_type == "GRU" and not site.attribute("linear_before_reset", 0):
        weights = [weights[0].part(0, 0, 2 * size), weights[0].part(0, 2 * size, size)]
    recalls = [_product_by(builder, weight) for weight in weights]
    return projected, _Cell(site, recalls, late_bias, own, activations)


def _cleared(
    builder: Builder, whole: Tensor, ends: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Zeros past each row's end, and as the last state of a row that has no step."""
    steps = whole.shape[0]
    if lengths:
        given, column = whole, lengths.along(0, 1)
        whole = builder.compute(
            "cleared",
            whole.shape,
            lambda t, b, *at: select(less(cast(t, column.dtype), column(b)), given(t, b, *at), 0),
        )
    elif current(below(0, steps)) == 1:
        return whole, ends
    counts = lengths or builder.sizes([steps], (), INT32)
    return whole, [
        builder.map("cleared", lambda n, x: select(less(0, n), x, 0), counts, end) for end in ends
    ]


TRANSLATORS: dict[str, Translator] = dict.fromkeys(_GATES, recurrent_layer)
# For the devices that take only fixed networks, and for the logs of releases that had no loops.
UNROLLING: dict[str, Translator] = dict.fromkeys(
    _GATES, partial(recurrent_layer, longest_unrolled=_LONGEST_UNROLLED)
)

"""The operators that run a graph many times: Loop, Scan and SequenceMap."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import onnx

from tenset.frontend.builder import Builder
from tenset.frontend.facts import current, decide, require, require_equal
from tenset.frontend.forks import Fails
from tenset.frontend.loops import ChangesRank, Turn, loop
from tenset.frontend.ports import dtype_name
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.containers import joined, length_of, row_of, stacked, zeros
from tenset.frontend.translate.joins import ValuesTurn, content_of, loop_of_values
from tenset.frontend.translate.sequences import as_sequence, element_at, first_to, pushed
from tenset.frontend.translate.site import Site, Value, from_front
from tenset.program.size import LARGEST, at_most, below, either, equal, is_open

_MOST_UNROLLED = 64  # turns


class Body(NamedTuple):
    graph: onnx.GraphProto
    run: Callable[[Sequence[Value]], list[Value]]  # raises Refused, or Fails
    returned: Sequence[bool]  # for each of the node's outputs, whether its graph returns it


class Refused(NotImplementedError):
    """Some nodes of a body are. The argument has each operator's reason."""


def _tensor(value: Value | None) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError("it has a sequence or an optional in the place of a tensor")
    return value


def _number(builder: Builder, value: Value, high: int = 1) -> int:
    return builder.read(_tensor(value).reshape(()), 0, high)[0]


def _passed_on(graph: onnx.GraphProto, taken: str, given: str) -> bool:
    """Whether the output `given` is the input `taken`."""
    copies = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    while given in copies:
        given = copies.pop(given)
    return given == taken


def _peeled(
    builder: Builder,
    count: int,
    initial: Sequence[Value],
    turn: Callable[[int, list[Value]], ValuesTurn],
) -> tuple[list[Value], list[Tensor]]:
    """The first turn, and then a loop. A sum that starts as a scalar changes its rank only once."""
    first, stacks = turn(0, list(initial)), []
    last, others = loop_of_values(
        builder, count - 1, first.carried, lambda at, x: turn(at + 1, x), first.goes_on
    )
    for row, rest in zip(first.stacked, others, strict=True):
        if rest.rank != row.rank + 1:
            raise ValueError("an output changes its rank from turn to turn")
        same = math.prod(map(equal, row.shape, rest.shape[1:]))
        require(either(same, equal(rest.shape[0], 0)), "an output changes its shape")
        stacks.append(
            joined(
                builder,
                [
                    row.reshape((1, *row.shape)),
                    rest.view((rest.shape[0], *row.shape), lambda *at: at),
                ],
            )
        )
    return last, stacks


def _repeated(
    builder: Builder,
    count: int,
    initial: Sequence[Value],
    turn: Callable[[int, list[Value]], ValuesTurn],
    stacks: Sequence[onnx.ValueInfoProto],
    starts: int = 1,
) -> tuple[list[Value], list[Tensor]]:
    """As one action if it can be, and else turn by turn."""
    try:
        with suppress(ChangesRank):
            return loop_of_values(builder, count, initial, turn, starts)
        if decide(starts) and decide(below(0, count)):
            return _peeled(builder, count, initial, turn)
    except Fails as failure:
        require(1 - starts * below(0, count), f"its body cannot run: {failure}")
    except NotImplementedError as refusal:
        if is_open(count, starts) or count > _MOST_UNROLLED:
            raise
        carried = list(initial)
        rows: list[Sequence[Tensor]] = []
        while starts and len(rows) < count:
            carried[:], row, starts = turn(len(rows), carried)
            rows.append(row)
            if is_open(starts) and len(rows) < count:
                raise refusal from None
        if rows:
            return carried, [stacked(builder, each).items for each in zip(*rows, strict=True)]
    types = (value.type.tensor_type for value in stacks)
    return list(initial), [
        builder.empty((0, *(size.dim_value for size in x.shape.dim)), dtype_name(x.elem_type))
        for x in types
    ]


def _loop(site: Site, body: Body) -> list[Value]:
    builder, graph = site.builder, body.graph
    initial = [value for value in site.inputs[2:] if value is not None]
    if len(graph.input) != 2 + len(initial) or len(graph.output) <= len(initial):
        raise ValueError(f"its body does not take and give its {len(initial)} values")
    count, starts = (
        _number(builder, x, high) if (x := site.optional(at)) else high
        for at, high in enumerate((LARGEST, 1))
    )
    names = zip(graph.input[2:], graph.output[1:], strict=False)
    changing = [at for at, (a, b) in enumerate(names) if not _passed_on(graph, a.name, b.name)]
    # ONNX Runtime gives the body these two as vectors, if it says that they are.
    shapes = [(1,) * bool(value.type.tensor_type.shape.dim) for value in graph.input[:2]]

    def all_of(carried: Sequence[Value]) -> list[Value]:
        given = dict(zip(changing, carried, strict=True))
        return [given.get(at, value) for at, value in enumerate(initial)]

    def turn(number: int, carried: list[Value]) -> ValuesTurn:
        own = builder.sizes([number], shapes[0]), builder.constant(True).reshape(shapes[1])
        goes_on, *results = body.run([*own, *all_of(carried)])
        rows = [*map(_tensor, results[len(initial) :])]
        return ValuesTurn([results[at] for at in changing], rows, _number(builder, goes_on))

    first, listed = [initial[at] for at in changing], graph.output[1 + len(initial) :]
    last, stacks = _repeated(builder, count, first, turn, listed, starts)
    finals = [
        value if declared.type.WhichOneof("value") in (None, "optional_type") else content_of(value)
        for value, declared in zip(all_of(last), graph.output[1:], strict=False)
    ]
    for at, is_returned in enumerate(body.returned[len(initial) : len(initial) + len(stacks)]):
        stacks[at] = _without_open_sizes_if_empty(stacks[at]) if is_returned else stacks[at]
    return [*finals, *stacks]


def _without_open_sizes_if_empty(stack: Tensor) -> Tensor:
    """After no turn, ONNX Runtime has 0 for each size that the file does not give. A stack that
    only other nodes read keeps its sizes, which are simpler to compute with."""
    has_turns = current(below(0, stack.shape[0]))
    shape = [size * has_turns if is_open(size) else size for size in stack.shape[1:]]
    return stack.view((stack.shape[0], *shape), lambda *at: at)


def _backwards(x: Tensor) -> Tensor:
    return x.part(0, x.shape[0] - 1, x.shape[0], -1)


def _row(builder: Builder, x: Tensor, at: int) -> Tensor:
    """A body is written even for a loop that has no turn."""
    return row_of(x, at) if x.size else zeros(builder, x.shape[1:], x)


def _scanned(
    builder: Builder, body: Body, states: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Along the first axis of each input."""
    for x in inputs:
        require_equal(x.shape[0], inputs[0].shape[0], "its inputs differ in length")
    inputs = [*map(builder.current, inputs)]

    def turn(number: int, carried: list[Value]) -> ValuesTurn:
        results = body.run([*carried, *(_row(builder, x, number) for x in inputs)])
        return ValuesTurn(results[: len(states)], [*map(_tensor, results[len(states) :])])

    listed = body.graph.output[len(states) :]
    last, stacks = _repeated(builder, inputs[0].shape[0], states, turn, listed)
    return [*map(_tensor, last)], stacks


def _scan(site: Site, body: Body) -> list[Value]:
    tensors = [site[at] for at in range(site.opset < 9, len(site.inputs))]
    count = site.attribute("num_scan_inputs")
    if not 0 < count <= len(tensors) == len(body.graph.input):
        raise ValueError(f"its body does not take its {len(tensors)} inputs")
    states, inputs = tensors[:-count], tensors[-count:]
    if site.opset < 9:
        return _batched_scan(site, body, states, inputs)

    def settings(kind: str, tensors: Sequence[Tensor]) -> list[tuple[Tensor, int, int]]:
        axes, directions = (
            site.attribute(f"scan_{kind}_{name}", [0] * len(tensors))
            for name in ("axes", "directions")
        )
        rows = zip(tensors, axes, directions, strict=True)
        return [(x, from_front(axis, x.rank), is_reversed) for x, axis, is_reversed in rows]

    for at, (x, axis, is_reversed) in enumerate(settings("input", inputs)):
        x = x.transpose([axis, *put(range(x.rank), axis)])
        inputs[at] = _backwards(x) if is_reversed else x
    last, stacks = _scanned(site.builder, body, states, inputs)
    outputs = settings("output", stacks)
    return [*last, *(first_to(_backwards(x) if back else x, axis) for x, axis, back in outputs)]


def _batched_scan(
    site: Site, body: Body, states: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Value]:
    """Opset 8's, whose tensors all have a batch first, and each row of that its own length."""
    builder, lengths, (batch, longest, *_) = site.builder, site.optional(0), inputs[0].shape
    directions = site.attribute("directions", [0] * len(inputs))
    for x in (*states, *inputs, *([lengths] if lengths else [])):
        require_equal(x.shape[0], batch, "its inputs differ in their batches")
    for x in inputs:
        require_equal(x.shape[1], longest, "its inputs differ in length")

    def turn(at: int, _: list[Tensor]) -> Turn:
        length = _number(builder, _row(builder, lengths, at), LARGEST) if lengths else longest
        require(at_most(length, longest), f"a length is over {longest}")
        rows = [_row(builder, x, at).part(0, 0, length) for x in inputs]
        rows = [_backwards(x) if back else x for x, back in zip(rows, directions, strict=True)]
        last, stacks = _scanned(builder, body, [_row(builder, x, at) for x in states], rows)
        rest = [zeros(builder, put(x.shape, 0, longest - length), x) for x in stacks]
        return Turn([], [*last, *(joined(builder, x) for x in zip(stacks, rest, strict=True))])

    return [*loop(builder, batch, [], turn)[1]]


def _sequence_map(site: Site, body: Body) -> list[Value]:
    builder, length = site.builder, length_of(as_sequence(site.inputs[0]))
    inputs = [x if isinstance(x, Tensor) else as_sequence(x) for x in site.inputs]
    for x in inputs:
        if not isinstance(x, Tensor):
            require_equal(length_of(x), length, "its sequences differ in length")

    def turn(at: int, carried: list[Value]) -> ValuesTurn:
        given = [x if isinstance(x, Tensor) else element_at(builder, x, at) for x in inputs]
        pairs = zip(carried, body.run(given), strict=True)
        return ValuesTurn([pushed(builder, sequence, _tensor(x)) for sequence, x in pairs])

    results: list[Value] = [()] * len(body.graph.output)
    if type(inputs[0]) is not tuple and length:
        return _repeated(builder, length, results, turn, [])[0]
    for at in range(length):
        results = list(turn(at, results).carried)
    return results


REPEATERS: dict[str, Callable[[Site, Body], list[Value]]] = {
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}

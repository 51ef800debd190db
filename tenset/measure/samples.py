"""The inputs at which an open network is tuned: a user's examples, or sensible random ones.

The choice depends on no seed and no clock, as a later run must find the same tasks in the log.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tenset.errors import TensetError
from tenset.frontend.interpret import Interpreter, Refused
from tenset.frontend.network import Append, Guard, Network, all_actions, blocks_of
from tenset.measure.open_axes import OpenAxes, Sizes, describe_shapes
from tenset.measure.random_inputs import Hints, follows_sizes, random_inputs
from tenset.measure.reference import given_inputs, source_of
from tenset.measure.roles import Role, is_state, roles_of, usual_sizes
from tenset.measure.switches import deciding_buffers, switches_of
from tenset.program.graph import ComputeGraph
from tenset.program.size import (
    LARGEST,
    Symbol,
    replacing,
    symbols_of,
    value_of,
)

Arrays = Sequence[np.ndarray]
Accepts = Callable[[Arrays], bool]
MOST_SAMPLES = 3
_MODERATE_WORK = 2e10  # multiply-adds; about half a second on two cores
_MODERATE_ELEMENTS = 1 << 21  # of an input
MOST_ELEMENTS = 1 << 28  # of any tensor, past which random values are taken to have exploded
_MOST_CALLS = 200_000
_ATTEMPTS, _FEW_ATTEMPTS = 100, 3
_MOST_MENDS = 40
_FEWEST_ROWS = 4
_CONTRAST = 2.5  # samples whose work differs by less are alike


@dataclass(frozen=True, eq=False)
class Sample:
    inputs: list[np.ndarray]
    work: int  # the iterations of all its kernels' calls
    path: frozenset[int]  # the identities of the nodes that it calls
    has_empty: bool  # whether an output is

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.inputs]


class Sampler:
    """Makes inputs that the network takes, and that `accepts` does too."""

    def __init__(self, network: Network, accepts: Accepts) -> None:
        self.network, self._accepts = network, accepts
        self._actions = list(all_actions(network.actions))
        self._guards = [each for each in self._actions if isinstance(each, Guard)]
        conditions = (guard.condition for guard in self._guards)
        self.axes = axes = OpenAxes(network.inputs, network.accepted, conditions)
        self.conditions = [  # that hold on every path
            each.condition
            for each in network.actions
            if isinstance(each, Guard) and self._is_of_inputs(each.condition)
        ]
        ports = {port.name: port for port in network.inputs}
        grown = (ports[name].shape[room.axis] for name, room in network.input_rooms.items())
        added = (each.added for each in self._actions if isinstance(each, Append))
        self.roles = roles_of(axes, axes.leaders_of(*grown), axes.leaders_of(*added))
        self.switches, self.deciding = switches_of(network), deciding_buffers(network)
        self._values_matter = bool(self.deciding.intersection(ports).difference(self.switches[0]))
        self._is_decoder = Role.PAST in self.roles.values()
        self.batches = [number for number, role in self.roles.items() if role is Role.BATCH]

    def _is_of_inputs(self, *sizes: int) -> bool:
        return all(symbol.number in self.axes.axes for symbol in symbols_of(*sizes))

    def example(self, given: Path | Mapping[str, np.ndarray]) -> Sample:
        """A user's. It may hold inputs that --input-value has fixed."""
        inputs = given_inputs(self.network.inputs, given, self.network.input_values)
        try:
            return self._ran(Interpreter(self.network, inputs, only_sizes=True), inputs)
        except Refused as refusal:
            raise TensetError(f"{source_of(given)}: {refusal}; change the example") from None

    def _ran(self, run: Interpreter, inputs: Arrays, is_random: bool = False) -> Sample:
        work, path = 0, set()
        for calls, visit in enumerate(run):
            work += visit.graph.main_stage.iterations
            path.add(id(visit.node))
            if is_random and (visit.graph.output.size > MOST_ELEMENTS or calls > _MOST_CALLS):
                raise Refused("random values make it too large")
        sizes = (size for port in self.network.outputs for size in port.shape)
        return Sample(
            [*inputs], work, frozenset(path), 0 in (value_of(x, run.values) for x in sizes)
        )

    def near(
        self,
        wanted: Sizes,
        given: Mapping[str, np.ndarray],
        exactly: Accepts | None = None,
        most_work: float = math.inf,
    ) -> Sample | None:
        """At round sizes near these that the guards on its path allow, with what fits of `given`.

        With `exactly`, which takes the place of `accepts`, the sizes are the very nearest. A sample
        that its data swell past `most_work` comes back at once, and `accepts` has not seen it.
        """
        conditions, accepts = list(self.conditions), exactly or self._accepts
        sizes = self.axes.nearest(wanted, conditions, self.batches, bool(exactly))
        fallback, spent, attempt = None, 0, 0
        while sizes is not None and self.largest_at(sizes) <= MOST_ELEMENTS:
            inputs = self.attempt(sizes, given, attempt)
            run = Interpreter(self.network, inputs, only_sizes=True)
            spent += self.work_at(sizes)
            try:
                sample = self._ran(run, inputs, is_random=True)
            except Refused as refusal:
                more = [*conditions, *self._broken(refusal, run.values)]
                if len(conditions) < len(more) <= len(self.conditions) + _MOST_MENDS:
                    mended = self.axes.nearest(wanted, more, self.batches, bool(exactly))
                    if mended is not None and mended != sizes:
                        conditions, sizes = more, mended
                        continue
            else:
                if self._is_swollen(sample, most_work):
                    return sample
                if not (sample.has_empty and fallback) and accepts(inputs):
                    if exactly or not (sample.has_empty and self._values_matter):
                        return sample
                    fallback = sample
            attempt += 1
            if attempt >= (_FEW_ATTEMPTS if exactly or spent > _MODERATE_WORK else _ATTEMPTS):
                break
        return fallback

    def settings_of(self, sample: Sample) -> dict[str, np.ndarray]:
        """Its inputs that would suit other sizes too."""
        return {
            port.name: array
            for port, array in zip(self.network.inputs, sample.inputs, strict=True)
            if not (symbols_of(*port.shape) or follows_sizes(port))
        }

    def describe(self, sizes: Sizes) -> str:
        return describe_shapes(self.network.inputs, self.axes.shapes(sizes))

    def attempt(
        self, sizes: Sizes, given: Mapping[str, np.ndarray], number: int = 0
    ) -> list[np.ndarray]:
        shapes = zip(self.network.inputs, self.axes.shapes(sizes), strict=True)
        past = max((sizes[n] for n, role in self.roles.items() if role is Role.PAST), default=0)
        hints = Hints(self.network.index_limits, self.deciding, given, past, self.switches[0])
        return random_inputs([port._replace(shape=shape) for port, shape in shapes], hints, number)

    def _broken(self, refusal: Refused, values: Mapping[int, int]) -> list[int]:
        """The condition of the guard that refused, with what was read from data as it was."""
        settled = replacing(
            lambda atom: (
                values[atom.number]
                if isinstance(atom, Symbol) and atom.number not in self.axes.axes
                else None
            )
        )
        for guard in self._guards:
            with suppress(KeyError):  # it is on another path
                if guard.error in str(refusal) and not value_of(guard.condition, values):
                    return [settled(guard.condition)]
        return []

    def _known_at(self, sizes: Sizes, measure: Callable[[ComputeGraph], int]) -> list[int]:
        """Without a run, so of both sides of a branch, and not of what depends on data."""
        values, found = self.axes.values(sizes), []
        for (graph, arguments), calls in self._calls.items():
            with suppress(KeyError):
                own = {at: value_of(size, values) for at, size in enumerate(arguments)}
                found += [value_of(measure(graph), own)] * calls
        return found

    @cached_property
    def _calls(self) -> Counter[tuple[ComputeGraph, tuple[int, ...]]]:
        return Counter((node.graph, node.sizes) for node in self.network.nodes)

    def work_at(self, sizes: Sizes) -> int:
        return sum(self._known_at(sizes, lambda graph: graph.main_stage.iterations))

    def largest_at(self, sizes: Sizes) -> int:
        """The elements of a tensor."""
        inner = self._known_at(sizes, lambda graph: graph.output.size)
        return max([0, *inner, *map(math.prod, self.axes.shapes(sizes))])

    def _stride(self, leader: int) -> int:
        """How many of its elements make one row of the shortest tensor that grows with it."""
        sizes = {size for node in self.network.nodes for size in node.sizes}
        own = [x for x in sizes if self._is_of_inputs(x) and self.axes.leaders_of(x) == [leader]]
        far = 1 << 20
        ends = [self.axes.values({leader: size}) for size in (far, 2 * far)]
        gains = (value_of(size, ends[1]) - value_of(size, ends[0]) for size in own)
        return max(round(far / min((gain for gain in gains if gain > 0), default=far)), 1)

    def usual(self) -> list[Sizes]:
        """The main sizes, and smaller ones or a decoder's prompt; before guards are asked."""
        lengths = [number for number, role in self.roles.items() if role is Role.LENGTH]
        is_stream = any(map(is_state, self.network.inputs))
        main, other = usual_sizes(self.roles, {n: self._stride(n) for n in lengths}, is_stream)
        if not self._is_decoder:
            main |= {n: 4 for n in self.batches if self.axes.bounds_of(n)[1] < LARGEST}
            main = self._moderated(self.in_ranges(main))
            other = {number: min(size, max(main[number] // 2, 1)) for number, size in other.items()}
        return [self.in_ranges(main), self.in_ranges(other)]

    def in_ranges(self, sizes: Sizes) -> Sizes:
        ends = {number: self.axes.bounds_of(number) for number in sizes}
        return {n: min(max(size, ends[n][0]), ends[n][1]) for n, size in sizes.items()}

    def _moderated(self, sizes: Sizes) -> Sizes:
        def is_large() -> bool:
            elements = max(map(math.prod, self.axes.shapes(sizes)), default=0)
            return elements > _MODERATE_ELEMENTS or self.work_at(sizes) > _MODERATE_WORK

        while is_large() and max(sizes.values(), default=0) > 32:
            sizes = {n: size if size <= 32 else size * 3 // 64 * 16 for n, size in sizes.items()}
        return sizes

    def chosen(self, given: Mapping[str, np.ndarray]) -> list[Sample]:
        """The main one first. Each side of a switch gets one."""
        (main, other), (first, *others) = self.usual(), self.switches
        if self._is_decoder:  # a merged decoder's prompt does not use the cache
            plans = [(main, first), (other, others[0] if others else first)]
        else:
            plans = [(main, first), (other, first), *((main, side) for side in others)]
        found: list[Sample] = []
        for at, (sizes, side) in enumerate(plans):
            if (sizes, side) not in plans[:at]:
                sample = self._moderate_near(
                    sizes, {**given, **side}, _MODERATE_WORK / (1 if sizes is main else 4)
                )
                if sample and (self._is_decoder or not any(_is_like(sample, x) for x in found)):
                    found.append(sample)
        is_alone = found and not any(each.path == found[0].path for each in found[1:])
        if is_alone and not self._is_decoder and found[0].work < _MODERATE_WORK / 4:
            sizes, wide = self.axes.sizes_in(found[0].shapes), 32 if found[0].work < 1e8 else 4
            sizes |= self.in_ranges({n: wide if sizes[n] == 1 else 1 for n in self.batches})
            sample = self.near(sizes, {**given, **first}) if self.batches else None
            found += [sample] if sample and sample.shapes != found[0].shapes else []
        return found[:MOST_SAMPLES]

    def _moderate_near(
        self, sizes: Sizes, given: Mapping[str, np.ndarray], most_work: float
    ) -> Sample | None:
        """Work that depends on the data, such as a vocoder's, shows only in a run."""
        sample = self.near(sizes, given, most_work=most_work)
        if not (sample and self._is_swollen(sample, most_work)):
            return sample
        share = most_work / sample.work
        smaller = {n: min(size, max(int(size * share), _FEWEST_ROWS)) for n, size in sizes.items()}
        return self.near(self.in_ranges(smaller), given) or self.near(sizes, given)

    def _is_swollen(self, sample: Sample, most_work: float) -> bool:
        return sample.work > 2 * max(most_work, self.work_at(self.axes.sizes_in(sample.shapes)))

    def spanning(self, examples: Sequence[Sample]) -> list[Sample]:
        """The first example and those least like it, and random inputs for what they all miss."""
        found = [self._filled(examples[0])]
        rest = list(examples[1:])
        while rest and len(found) < MOST_SAMPLES:
            rest.sort(key=lambda each: _novelty(each, found))
            if not any(_is_like(rest[-1], each) for each in found):
                found.append(self._filled(rest[-1]))
            rest.pop()
        works = [each.work for each in found]
        is_narrow = self.network.has_open_inputs and max(works) < _CONTRAST * min(works)
        covered = frozenset().union(*(each.path for each in found))
        misses = len(self.switches) > 1 and any(
            covered.isdisjoint(map(id, all_actions(block.actions)))
            for action in self.network.actions
            for block in blocks_of(action)
        )
        if is_narrow or misses:
            given = self.settings_of(found[0])
            made = max(self.chosen(given), key=lambda each: _novelty(each, found), default=None)
            if made and not any(_is_like(made, each) for each in found):
                found = [*found[: MOST_SAMPLES - 1], made]
        return found

    def _filled(self, example: Sample) -> Sample:
        """No task can be made at a size of 0, such as a first step's past."""
        sizes = self.axes.sizes_in(example.shapes)
        if 0 not in sizes.values():
            return example
        usual = self.usual()[1]
        sizes = {n: size or usual[n] for n, size in sizes.items() if n in usual}
        return self.near(sizes, self.settings_of(example)) or example


def _novelty(sample: Sample, others: Sequence[Sample]) -> tuple[bool, float]:
    is_new = bool(sample.path.difference(*(each.path for each in others)))
    return is_new, min(abs(math.log((sample.work + 1) / (each.work + 1))) for each in others)


def _is_like(a: Sample, b: Sample) -> bool:
    return a.path <= b.path and _novelty(a, [b])[1] < math.log(1.3)


def describe(network: Network, inputs: Arrays) -> str:
    return describe_shapes(network.inputs, [array.shape for array in inputs])

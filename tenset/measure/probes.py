"""The sizes at which an open network is checked, though it was never tuned at them."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from tenset.measure.open_axes import Sizes
from tenset.measure.roles import Role
from tenset.measure.samples import Sample, Sampler
from tenset.program.size import LARGEST, bounds

_MOST_AXES = 4  # that are made empty, or made to broadcast, one at a time


class Probe(NamedTuple):
    sizes: Sizes  # within the user's ranges; guards may not allow them
    like: Sample  # whose settings, such as a sample rate, it keeps
    is_promised: bool = False  # 1, the first primes or a range's end, which may cost more
    parts: Sequence[Sizes] = ()  # to check in its place if it costs too much


def probes_of(sampler: Sampler, samples: Sequence[Sample]) -> list[Probe]:
    """Those that matter most come first."""
    by_work = sorted(samples, key=lambda each: each.work)
    paths: list[Sample] = []
    for sample in by_work:
        if not any(sample.path <= each.path for each in paths):
            paths.append(sample)
    if not (samples and sampler.axes.leaders):
        return []
    leaders, small = sampler.axes.leaders, by_work[0]
    probes = [Probe(sampler.in_ranges(dict.fromkeys(leaders, 1)), each, True) for each in paths]
    probes += [Probe(_primes(sampler, each, 0.7, 3), each, True) for each in paths]
    probes += _ends(sampler, small)
    for sample in paths:
        base = _primes(sampler, sample, 0.4, 2)
        empties = (sampler.in_ranges(base | {number: 0}) for number in leaders[:_MOST_AXES])
        probes += [Probe(sizes, sample) for sizes in empties if 0 in sizes.values()]
    probes += [
        Probe(sizes, small) for sizes in _broadcasts(sampler, _primes(sampler, small, 0.4, 2))
    ]
    return [*probes, Probe(_primes(sampler, by_work[-1], 1.2, 1), by_work[-1])]


def _primes(sampler: Sampler, sample: Sample, scale: float, batch: int) -> Sizes:
    """Each axis has another, so that no two can be mixed up unnoticed."""
    own = sampler.axes.values(sampler.axes.sizes_in(sample.shapes))
    sizes: Sizes = {}
    for number, role in sampler.roles.items():
        start = batch if role is Role.BATCH else max(int(own[number] * scale), 3)
        free = (n for n in count(start) if n not in sizes.values() and _is_prime(n))
        sizes[number] = 1 if start == 1 else next(free)
    return sampler.in_ranges(sizes)


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _ends(sampler: Sampler, small: Sample) -> Iterator[Probe]:
    axes = sampler.axes
    own = axes.values(axes.sizes_in(small.shapes))
    base = {number: own[number] for number in axes.leaders}
    ranges = {n: ends for n in axes.leaders if (ends := axes.bounds_of(n)) != (0, LARGEST)}
    if ranges:
        yield Probe(base | {number: low for number, (low, _) in ranges.items()}, small, True)
        highs = {number: high for number, (_, high) in ranges.items()}
        parts = [base | {number: high} for number, high in highs.items() if len(highs) > 1]
        yield Probe(base | highs, small, True, parts)
    for number in axes.leaders:  # such as the rows of a table of positions
        _, port, position = axes.axes[number]
        limit = bounds(sampler.network.accepted[axes.ports.index(port)].shape[position])[1]
        if limit < axes.bounds_of(number)[1]:
            yield Probe(base | {number: limit}, small)


def _broadcasts(sampler: Sampler, base: Sizes) -> Iterator[Sizes]:
    """One of the axes that go together is 1, and the others are not."""
    axes, kinds = sampler.axes, {}
    for leader in axes.leaders:
        first, *others = axes.group_of(leader)
        for symbol, port, position in others:
            if symbol.low <= 1 < base[leader]:
                kinds[leader, len(port.shape), position] = base | {symbol.number: 1}
        if others and first.symbol.low <= 1 < base[leader]:
            rest = {each.symbol.number: axes.values(base)[each.symbol.number] for each in others}
            kinds[leader, 0, 0] = base | rest | {leader: 1}
    allowed = (x for x in kinds.values() if axes.nearest(x, sampler.conditions, (), True) == x)
    yield from list({str(x): x for x in (*allowed, *kinds.values())}.values())[:_MOST_AXES]

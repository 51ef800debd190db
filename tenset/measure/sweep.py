"""Hold an open library to the reference on every example and sample, and at untuned sizes."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tenset.errors import TensetError
from tenset.measure.check import Check, Comparison
from tenset.measure.isolated import Isolated
from tenset.measure.network import Runner
from tenset.measure.open_axes import Sizes
from tenset.measure.probes import Probe, probes_of
from tenset.measure.samples import MOST_ELEMENTS, Sample, Sampler, describe

Arrays = Sequence[np.ndarray]
_SMALL_SECONDS = 0.3  # a size that takes no longer is checked whatever the budget
_PROMISED_SECONDS = 30  # and so is one that is promised, up to this
_LEAST_WORK = 1e8  # under which a run's time is mostly overhead
_NUMPY_SLOWDOWN = 10  # of a check in which each kernel is held to NumPy


@dataclass
class Sweep:
    sampler: Sampler
    check: Check
    judge: Callable[[Arrays, Runner], Comparison]  # of outputs, against `check`; it may raise
    seconds: float  # for the untuned sizes
    comparisons: list[Comparison] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)  # each as `describe` has it
    left_out: list[str] = field(default_factory=list)  # promised sizes that cost too much
    refused: list[str] = field(default_factory=list)  # though ONNX Runtime takes them
    _seen: list[tuple[Sample, list[tuple[int, ...]]]] = field(default_factory=list)
    _seconds_per_work: float = 0
    _spent: list[float] = field(default_factory=list)  # the seconds of each untuned size
    _following_seconds: float = 0

    def run(self, runner: Runner, samples: Sequence[Sample], examples: Sequence[Arrays]) -> None:
        """The main sample is the last that `check` uses, and is left for the caller to judge."""
        main, *others = samples
        for inputs in examples:
            if not any(all(map(np.array_equal, inputs, each.inputs)) for each in samples):
                self._given(runner, inputs)
        for sample in others:
            self._given(runner, sample.inputs)
        if probes := probes_of(self.sampler, samples):
            self._seen = [(sample, sample.shapes) for sample in samples]
            self._time(runner, main)
            with closing(Isolated(self.check.source)) as self._isolated:
                for probe in probes:
                    self._probe(runner, probe)
            self.check.is_hurried = False
        self.check.use(self._named(main.inputs))
        self.checked.append(describe(self.sampler.network, main.inputs))

    def _time(self, runner: Runner, sample: Sample) -> None:
        self.check.peer()
        start = time.monotonic()
        self._outputs(runner, sample.inputs)
        work = self.sampler.work_at(self.sampler.axes.sizes_in(sample.shapes))
        follower = self.check.follower  # which cannot hurry where ONNX Runtime is far off
        slowdown = _NUMPY_SLOWDOWN if self.check.nodes or (follower and not follower.noise) else 1
        self._seconds_per_work = (time.monotonic() - start) * slowdown / max(work, _LEAST_WORK)

    def _named(self, inputs: Arrays) -> dict[str, np.ndarray]:
        return {p.name: x for p, x in zip(self.sampler.network.inputs, inputs, strict=True)}

    def _outputs(self, runner: Runner, inputs: Arrays) -> Arrays:
        self.check.use(self._named(inputs))
        try:
            return runner.run(inputs)
        except TensetError as refusal:
            raise self._refused(inputs, refusal) from None

    def _given(self, runner: Runner, inputs: Arrays) -> None:
        self._judged(runner, inputs, self._outputs(runner, inputs))

    def _judged(self, runner: Runner, inputs: Arrays, outputs: Arrays) -> None:
        self.comparisons.append(self.judge(outputs, runner))
        self.checked.append(describe(self.sampler.network, inputs))

    def _refused(self, inputs: Arrays, refusal: TensetError) -> TensetError:
        sizes = describe(self.sampler.network, inputs)
        return TensetError(
            f"{self.check.source.name}: the reference takes {sizes or 'the inputs'}, and the "
            f"library does not ({refusal}); leave such sizes out with a range, as in "
            "--input-shape NAME=1..8,32..512"
        )

    def _probe(self, runner: Runner, probe: Probe) -> None:
        sampler, axes = self.sampler, self.sampler.axes
        sizes = axes.nearest(probe.sizes, sampler.conditions, sampler.batches, is_exact=True)
        given = sampler.settings_of(probe.like)
        if sizes is not None and not self._can_afford(sizes, probe):
            if probe.is_promised:
                self.left_out.append(sampler.describe(sizes))
            for part in probe.parts:
                self._probe(runner, probe._replace(sizes=part, parts=()))
            return
        if sizes == probe.sizes and (probe.like, axes.shapes(sizes)) in self._seen:
            return
        start = time.monotonic()
        sample = sampler.near(probe.sizes, given, partial(self._is_taken, probe.like))
        if not sample or sample.shapes != axes.shapes(probe.sizes):
            self._check_refusal(runner, probe)
        if sample and (probe.like, sample.shapes) not in self._seen:
            self._seen.append((probe.like, sample.shapes))
            self._spent.append(time.monotonic() - start + self._untuned(runner, sample))

    def _untuned(self, runner: Runner, sample: Sample) -> float:
        """Returns the seconds that count. Following a quantized network's roundings is slow, so it
        has as much time again, and does not crowd out sizes."""
        cost = sample.work * self._seconds_per_work * _NUMPY_SLOWDOWN
        self.check.is_hurried = self._following_seconds + cost > self.seconds
        start = time.monotonic()
        outputs = self._outputs(runner, sample.inputs)
        plain = time.monotonic() - start
        self._judged(runner, sample.inputs, outputs)
        seconds = time.monotonic() - start
        if self.check.is_hurried or not self.check.follower:
            return seconds
        self._following_seconds += seconds
        return plain

    def _can_afford(self, sizes: Sizes, probe: Probe) -> bool:
        if self.sampler.largest_at(sizes) > MOST_ELEMENTS:
            return False
        seconds = self.sampler.work_at(sizes) * self._seconds_per_work
        allowed = _PROMISED_SECONDS if probe.is_promised else _SMALL_SECONDS
        is_cheap = max(seconds, min(self._spent, default=0)) <= allowed
        return is_cheap or seconds <= self.seconds - sum(self._spent)

    def _is_taken(self, like: Sample, inputs: Arrays) -> bool:
        """An empty tensor can end ONNX Runtime's process, and small inputs can lead to one."""
        is_safe = all(a.size >= b.size for a, b in zip(inputs, like.inputs, strict=True))
        return (is_safe or self._is_run_safely(inputs)) and self.check.takes(self._named(inputs))

    def _is_run_safely(self, inputs: Arrays) -> bool:
        named = self._named(inputs)
        if self.check.peer() and not self.check.source.is_large:
            return self._isolated.takes(self.check.feed | named)
        # There is no room for another copy, or no session to copy. An empty cache is usual.
        caches = self.sampler.network.input_rooms
        is_usual = all(x.size or (name in caches and len(x)) for name, x in named.items())
        return is_usual and self.check.takes(named)

    def _check_refusal(self, runner: Runner, probe: Probe) -> None:
        """A guard may refuse only what ONNX Runtime refuses too. docs/onnx.md lists exceptions,
        all at empty or broadcast sizes, so those are reported and do not stop the export."""
        sampler, axes = self.sampler, self.sampler.axes
        if axes.nearest(probe.sizes, (), (), True) != probe.sizes or not self.check.peer():
            return
        if max(map(math.prod, axes.shapes(probe.sizes))) > MOST_ELEMENTS:
            return
        inputs = sampler.attempt(probe.sizes, sampler.settings_of(probe.like))
        try:
            runner.run(inputs)
        except TensetError as refusal:
            if self._is_run_safely(inputs):
                is_broadcast = len(probe.sizes) > len(axes.leaders)
                if all(each.size for each in inputs) and not is_broadcast:
                    raise self._refused(inputs, refusal) from None
                self.refused.append(sampler.describe(probe.sizes))

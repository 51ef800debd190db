"""Phase 5. Check the network, and time it, on its device."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tenset.measure.check import ONNX_RUNTIME, Comparison, worst_of
from tenset.measure.device import Device
from tenset.measure.mismatch import check_outputs
from tenset.measure.network import NetworkJob, NetworkRun, Runner
from tenset.measure.sweep import Sweep
from tenset.tuning.build import Built
from tenset.tuning.choose import Chosen

_TIMING_SECONDS = 1.5
_UNSEARCHED_SHARE = 0.2  # of that, since a build without a search takes only seconds
_SWEEP_SHARE, _LEAST_SWEEP_SECONDS = 0.1, 5  # of the run so far, for sizes that were not tuned


@dataclass(frozen=True)
class Checked:
    chosen: Chosen
    run: NetworkRun
    sizes: Sequence[str] = ()  # at which an open network was checked
    left_out: Sequence[str] = ()  # that would have cost too much
    refused: Sequence[str] = ()  # empty or broadcast ones, which ONNX Runtime takes


def check_phase(built: Built, device: Device, started: float) -> Checked:
    """`started` is when the run did, by time.monotonic."""
    share = 1 if built.chosen.searched.new_trials else _UNSEARCHED_SHARE
    imported, seconds = built.chosen.imported, (_TIMING_SECONDS * share,) * 2
    check, network, sampler = imported.check, imported.network, imported.sampler
    if sampler and not imported.samples:
        nothing = Comparison(None, ONNX_RUNTIME, [port.name for port in network.outputs], 0)
        return Checked(built.chosen, NetworkRun(nothing, ""))
    judge = partial(check_outputs, check, network)

    def judged(outputs: Sequence[np.ndarray], runner: Runner) -> Comparison:
        return judge(outputs, runner.name, runner.compiled)

    def other_examples(runner: Runner) -> None:
        main = check.inputs
        for inputs in imported.examples:
            check.use(dict(zip(main, inputs, strict=True)))
            found.append(judged(runner.run(inputs), runner))
        check.use(main)

    found: list[Comparison] = []
    job = NetworkJob(built.library, built.executable, imported.inputs, judge, check, seconds)
    if not sampler:
        run = device.run_network(replace(job, before=other_examples))
        return Checked(built.chosen, _with_worst(run, found))
    budget = max((time.monotonic() - started) * _SWEEP_SHARE, _LEAST_SWEEP_SECONDS)
    sweep = Sweep(sampler, check, judged, budget)
    before = partial(sweep.run, samples=imported.samples, examples=imported.examples)
    run = device.run_network(replace(job, before=before))
    sizes = [*filter(None, dict.fromkeys(sweep.checked))]
    return Checked(
        built.chosen, _with_worst(run, sweep.comparisons), sizes, sweep.left_out, sweep.refused
    )


def _with_worst(run: NetworkRun, others: Sequence[Comparison]) -> NetworkRun:
    assert run.comparison
    return replace(run, comparison=worst_of([run.comparison, *others]))

"""What spares a run of `tune` in the tests' process the work that an earlier run has done."""

import math
from unittest import mock

from tenset.measure.device import Device
from tenset.measure.devices.cpu import Cpu
from tenset.search import evolution
from tenset.system.pool import Pool, new_worker
from tenset.tuning.spread import _evolved

_RELOAD = f"import importlib, {Cpu.timer}; importlib.reload({Cpu.timer})"


class LastingBuilder(Pool):
    """A builder holds no state, and takes seconds to import TVM. Tests tune the same few networks,
    so it builds each program once."""

    def __init__(self):
        super().__init__(Device.compiler, 1)
        self._builds = {}

    def submit(self, function, *arguments, seconds=math.inf):
        if function != "compile_kernel":
            return super().submit(function, *arguments, seconds=seconds)
        graph, steps, target = arguments
        key = graph, graph.digest, repr(steps), str(target)
        known = self._builds.get(key)
        done = known and known.done() and not known.exception() and known.result()
        if not done or done.failure or done.seconds > seconds:
            self._builds[key] = super().submit(function, *arguments, seconds=seconds)
        return self._builds[key]

    def stop(self): ...

    def close(self):
        super().stop()


class LentTimer:
    """A new timer would compile the thread pool. This one forgets all else when it is stopped."""

    def __init__(self, worker):
        self._worker, self._is_clean = worker, False

    def start(self): ...

    def call(self, *call):
        if not self._is_clean:
            self._worker.call(60, exec, _RELOAD)
            self._is_clean = True
        return self._worker.call(*call)

    def stop(self):
        self._is_clean = False

    close = stop


def _evolved_briefly(*arguments):
    """Also in a builder. It leaves alone the choice of a run without trials."""
    with mock.patch.multiple(evolution, _SAMPLES=64, _CHILDREN=32):
        return _evolved(*arguments)


def quicken(patch, builder, timer):
    """One builder, since the other core is busy with other tests, and short last timings."""
    patch.setattr(
        "tenset.measure.device.Pool",
        lambda module, _: builder if module == Device.compiler else Pool(module, 1),
    )
    patch.setattr(
        "tenset.measure.devices.cpu.new_worker",
        lambda module: LentTimer(timer) if module == Cpu.timer else new_worker(module),
    )
    patch.setattr("tenset.measure.steady._ATTEMPTS", 1)  # other tests keep the CPU unsteady
    patch.setattr("tenset.search.space._GPU_EFFORT", 0.05)
    patch.setattr("tenset.tuning.spread._evolved", _evolved_briefly)
    # Each step runs a template 48 times. tests/templates/test_tuners.py anneals in full.
    patch.setattr("tenset.templates.xgb_tuner._FIRST_STEPS", 4)
    patch.setattr("tenset.templates.xgb_tuner._STEPS", 1)
    patch.setattr("tenset.tuning.checked._TIMING_SECONDS", 0.05)
    patch.setattr("tenset.tuning.mixes._MIX_SECONDS", 0.02)
    patch.setattr("tenset.tuning.mixes._MIXES", 4)
    patch.setattr("tenset.cli.bench._SECONDS", (0.05, 0.5))
    patch.setattr("tenset.cli.bench._BRIEF_SECONDS", (0.05, 0.05))

"""TVM's gradient task scheduler, asked only which task gets the next batch.

Our strategy searches, measures and logs a batch in one call. The scheduler then sees it as a single
trial whose latency is the task's best, through a builder and a runner that do nothing. So a batch
is logged before the next starts, and its size, the trial budget and a resumed history are ours.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api

from tenset.tuning.metaschedule.context import LightContext, mute

_UNLIMITED = 1 << 30
_UNKNOWN_SECONDS = 100.0  # the scheduler starves a task without a latency; this puts it first


class _Scheduler(ms.task_scheduler.GradientBased):
    def __init__(self, seed: int) -> None:
        """With TVM's default settings, but without its table, which would show our stand-ins."""
        self.__init_handle_by_constructor__(
            _ffi_api.TaskSchedulerGradientBased, mute, 0.2, 3, seed % _UNLIMITED + 1
        )


@derived_object
class _Strategy(ms.search_strategy.PySearchStrategy):
    def __init__(self, generate: Callable[[], Any]) -> None:
        self._generate = generate

    def generate_measure_candidates(self) -> Any:
        return self._generate()

    def _initialize_with_tune_context(self, *_: object) -> None:
        pass

    def pre_tuning(self, *_: object) -> None:
        pass

    def post_tuning(self) -> None:
        pass

    def notify_runner_results(self, *_: object) -> None:
        pass


@derived_object
class _Builder(ms.builder.PyBuilder):
    def build(self, inputs: Sequence[Any]) -> list[Any]:
        return [ms.builder.BuilderResult("", None) for _ in inputs]


@derived_object
class _Done(ms.runner.PyRunnerFuture):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def done(self) -> bool:
        return True

    def result(self) -> Any:
        return ms.runner.RunnerResult([self._seconds], None)


@derived_object
class _Runner(ms.runner.PyRunner):
    def __init__(self, futures: list[Any]) -> None:
        self._futures = futures

    def run(self, _: Sequence[Any]) -> list[Any]:
        return self._futures[-1:]


def schedule_tasks(
    calls: Sequence[float], run_batch: Callable[[int], float | None], seed: int
) -> None:
    """Calls `run_batch(task)` for each task in order, and then wherever most is to be gained.

    It returns the task's best latency so far (infinite without one), or None to end that task.
    """
    source = te.placeholder((1,))
    module = tvm.IRModule({"main": te.create_prim_func([source, te.compute((1,), source)])})
    candidate = ms.MeasureCandidate(Schedule(module), [])
    futures: list[Any] = []  # TVM holds them only weakly
    raised: list[BaseException] = []  # would lose their type on the way through TVM

    def generate(task: int) -> Any:
        try:
            seconds = None if raised else run_batch(task)
        except BaseException as error:
            raised.append(error)
            return None
        if seconds is None:
            return None
        futures.append(_Done(seconds if math.isfinite(seconds) else _UNKNOWN_SECONDS))
        return [candidate]

    strategies = [_Strategy(lambda task=task: generate(task)) for task in range(len(calls))]  # type: ignore[misc]
    contexts = [
        LightContext(module, tvm.target.Target("llvm"), each, str(task))
        for task, each in enumerate(strategies)
    ]
    _Scheduler(seed).tune(
        contexts,
        list(calls),
        _UNLIMITED,
        _UNLIMITED,
        1,
        _Builder(),
        _Runner(futures),
        [],
        None,
        None,
    )
    if raised:
        raise raised[0]

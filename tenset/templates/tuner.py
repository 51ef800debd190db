"""Search a template's space on this CPU or GPU, with the search loop of `tenset tune`."""

import math
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING

import orjson

from tenset.api.arguments import FileName, file_errors, path_of, thread_count, whole_number
from tenset.api.cost_model import CostModel
from tenset.errors import TensetError
from tenset.program.machine import machine_of
from tenset.records.record import append_lines, error_name, first_line
from tenset.records.tuning_log import Trial as Logged
from tenset.system.files import check_writable
from tenset.templates.config import Config
from tenset.templates.config_log import ConfigRecord, config_line, read_configs, target_text
from tenset.templates.table import TUNERS
from tenset.templates.template import TemplateTask

if TYPE_CHECKING:
    from tenset.learning.models import cost_model

_BATCH = 16


@dataclass(frozen=True)
class Trial:
    config: Config
    latency_seconds: float  # infinite if it failed
    error: str  # "", or a name such as "instantiation_error"
    message: str
    _record: ConfigRecord = field(repr=False)


Callback = Callable[["Tuner", Sequence[Trial]], None]


class Tuner:
    """`kind` is "xgb", "ga", "random" or "gridsearch". It can be pickled, and tune on later."""

    def __init__(
        self,
        task: TemplateTask,
        kind: str = "xgb",
        *,
        loss: str = "rank",
        history: FileName | Iterable[FileName] = (),
        model: FileName | CostModel | None = None,
        threads: int | None = None,
        seed: int = 0,
    ) -> None:
        from tenset.runtime.cores import default_threads

        if not isinstance(task, TemplateTask):
            raise TensetError(
                "a Tuner takes a template's task; make one with my_template.task(...)"
            )
        if kind not in TUNERS or loss not in ("rank", "reg"):
            raise TensetError(
                f"there is no tuner {kind!r} with loss {loss!r}; "
                "use xgb, ga, random or gridsearch, and rank or reg"
            )
        self._task, self._model, self._target = task, model, task._target()
        self._threads = default_threads() if threads is None else thread_count(threads)
        make = TUNERS[f"xgb-{loss}" if kind == "xgb" else kind]
        self._inner = make(task._template.space, whole_number("seed", seed, 0))
        self._trials: list[Trial] = []
        self._planned = 0
        for log in [history] if isinstance(history, str | PathLike) else history:
            if not self._learn(log):
                warnings.warn(
                    f"{log}: has no config that fits {task._function}, so it teaches nothing",
                    stacklevel=2,
                )

    @property
    def trials(self) -> list[Trial]:
        """In the order in which they were measured."""
        return list(self._trials)

    @property
    def best(self) -> Trial | None:
        working = (trial for trial in self._trials if not trial.error)
        return min(working, key=lambda trial: trial.latency_seconds, default=None)

    def tune(
        self,
        trials: int,
        *,
        early_stopping: int | None = None,
        callbacks: Sequence[Callback] = (),
        build_timeout: float = 10,
        run_timeout: float = 25,
    ) -> Trial | None:
        """Measure up to `trials` more configs. Returns the best so far, if any worked."""
        from tenset.measure.device import DeviceOptions
        from tenset.measure.devices import open_device
        from tenset.templates.template_search import describe
        from tenset.templates.user_search import UserSearch
        from tenset.tuning.progress import Progress
        from tenset.tuning.search_loop import Budget, SearchLoop

        template, start = self._task._template, len(self._trials)
        left = template.space.size - len(self._inner.measured)
        self._planned = start + min(whole_number("trials", trials, 0), left)
        never = early_stopping in (None, -1)
        patience = math.inf if never else whole_number("early_stopping", early_stopping)
        self._check(self._task._target(), callbacks, build_timeout, run_timeout)
        machine = machine_of(self._target, self._threads)
        described = partial(describe, template, machine, self._scorer())
        target = target_text(self._target, self._threads)

        def observe(number: int, trial: Logged, cause: str) -> None:
            outcome = trial.costs, trial.error, trial.seconds, trial.timestamp
            self._add(template.record(number, target, *outcome), cause)

        def call_back(batch: Sequence[Logged]) -> None:
            for callback in callbacks:
                callback(self, self._trials[-len(batch) :])

        propose = partial(self._inner.propose, describe=described)
        search = UserSearch(template, self._task._graph, propose, observe)
        options = DeviceOptions(self._target, self._threads, build_timeout, run_timeout)
        with open_device(options) as device:
            if self._planned > start and (best := self.best):
                search.go_on_from(best.config.index, best.latency_seconds, device)
            budget = Budget(self._planned - start, _BATCH, patience, smallest_batch=_BATCH)
            # With no network around it, a kernel's weights stay in the cache.
            SearchLoop([search], device, budget, 0, call_back, Progress()).run(0)
        return self.best

    def _check(self, here: object, callbacks: Sequence[Callback], *timeouts: float) -> None:
        if here != self._target:
            raise TensetError(
                f'this tuner measured on "{self._target}", which is not this machine; '
                "make a new one, with the old log as its history"
            )
        if self._inner.space.sizes != self._task._template.space.sizes:
            raise TensetError("the template's knobs have changed; make a new Tuner with a history")
        if not isinstance(callbacks, list | tuple) or not all(
            callable(each) and each not in (log_to_file, progress_bar) for each in callbacks
        ):
            raise TensetError("callbacks must be a list, such as [tenset.progress_bar()]")
        if not all(isinstance(each, int | float) and 0 < each < 1e6 for each in timeouts):
            raise TensetError("a timeout must be a number of seconds above 0, and below a million")

    def _scorer(self) -> "cost_model.CostModel":
        from tenset.learning.models.table import load_model, new_model, shipped_model_path

        if isinstance(self._model, CostModel):
            return self._model._inner
        if self._model is None and self._target.is_gpu:  # the shipped model knows none
            return new_model("analytical", 0)
        with file_errors():
            return load_model(shipped_model_path() if self._model is None else path_of(self._model))

    def _learn(self, log: FileName) -> bool:
        """From the records of this template, whatever their arguments. The configs of this very
        task on this machine become trials, so none is measured again. Returns whether any fit."""
        from tenset.templates.template_search import describe, teach

        groups: dict[tuple[str, str], list[ConfigRecord]] = {}
        with file_errors():
            for record in read_configs(path_of(log)):
                if record.template == self._task._template.name:
                    groups.setdefault((record.key, record.target), []).append(record)
        machine, own, fits = machine_of(self._target, self._threads), self._task, False
        for (key, target), records in groups.items():
            with suppress(TensetError, TypeError):  # the template took other arguments then
                task = own if key == own._key else own._function.task(*orjson.loads(key)[1])
                numbers = map(task._template.space.find, (record.knobs for record in records))
                known = {n: each for n, each in zip(numbers, records, strict=True) if n is not None}
                fits |= bool(known)
                if task is own and target == target_text(self._target, self._threads):
                    for number in [each for each in known if each not in self._inner.measured]:
                        self._add(known[number]._replace(number=number), "")
                else:
                    latencies = {number: each.latency_seconds for number, each in known.items()}
                    teach(
                        self._inner,
                        latencies,
                        partial(describe, task._template, machine, self._scorer()),
                    )
        return fits

    def _add(self, record: ConfigRecord, message: str) -> Trial:
        latency = record.latency_seconds
        error = "" if latency < math.inf else error_name(record.error)
        self._inner.observe(record.number, latency)
        self._trials.append(Trial(self._task.space[record.number], latency, error, message, record))
        return self._trials[-1]


def log_to_file(path: FileName) -> Callback:
    """A callback that appends each trial to a log in AutoTVM's format."""
    log = path_of(path).absolute()
    check_writable(log)
    # A crash may have cut the first record anywhere.
    if not b'{"i'.startswith(first_line(log)[:3]):
        raise TensetError(f"{log}: exists, and is not a log; name another file")
    append_lines(log, [])

    def append(tuner: Tuner, trials: Sequence[Trial]) -> None:
        with file_errors():
            append_lines(log, [config_line(trial._record) for trial in trials])

    return append


def progress_bar(prefix: str = "") -> Callback:
    """A callback that shows the trials so far and the best speed, on standard error."""

    def show(tuner: Tuner, trials: Sequence[Trial]) -> None:
        done, failed = len(tuner._trials), sum(bool(each.error) for each in tuner._trials)
        text = f"{prefix.rstrip()} trial {done} of {tuner._planned}, {failed} failed".lstrip()
        if best := tuner.best:
            gflops = tuner._task._graph.flops / best.latency_seconds / 1e9
            text += f", best {best.latency_seconds * 1e3:.4f} ms ({gflops:.1f} GFLOPS)"
        print(text, file=sys.stderr, flush=True)

    return show

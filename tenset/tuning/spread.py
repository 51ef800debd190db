"""Evolve many tasks' programs at once, in the builders' processes.

A worker gets a copy of a search, which evolves the same programs wherever it runs. So a seed gives
one result on any number of cores, and a job that fails is just done again here.
"""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, NamedTuple

from tenset.learning.models.cost_model import CostModel
from tenset.learning.models.table import Portable, from_portable, portable
from tenset.measure.device import PATIENT_BUILD_SECONDS, Device
from tenset.program.machine import Machine, machine_of
from tenset.program.target import Target
from tenset.program.task import Task
from tenset.records.tuning_log import Trial
from tenset.search.candidate import Candidate
from tenset.system.imports import import_quickly
from tenset.system.pool import Done
from tenset.tuning.task_search import Search, TaskSearch

_LEAST_TASKS = 5  # fewer take less time than a worker does to load the model
_FEW_BUILDERS = 3
# Of their builds, which wait for the checks of kernels. Sooner they would only take a core from
# this process, and then leave one idle.
_HELD_SHARE = 1 / 3
_FULL_EFFORT_SHARE, _LEAST_EFFORT = 1 / 2, 0.25


class _Copy(NamedTuple):
    """What makes a search again."""

    task: Task
    machine: Machine
    seed: int
    trials: Sequence[Trial]
    narrowed: Any
    network_weight_bytes: int

    @staticmethod
    def of(search: TaskSearch) -> "_Copy":
        return _Copy(
            search.task,
            search.machine,
            search.seed,
            search.trials,
            search.space.narrowed,
            search.network_weight_bytes,
        )

    def search(self, model: CostModel) -> TaskSearch:
        search = TaskSearch(
            -1, self.task, self.machine, model, self.seed, self.trials, self.network_weight_bytes
        )
        search.space.narrowed = self.narrowed
        return search


class _Job:
    """`function(the copy's search, *arguments)`, which is done here unless a worker does it."""

    def __init__(
        self, copy: _Copy, model: CostModel, function: Callable[..., Any], *arguments: Any
    ) -> None:
        self._copy, self._model, self._function, self._arguments = copy, model, function, arguments
        self._future: Future[Done] | None = None

    def send(self, device: Device, model: Portable, *more: Any, seconds: float = math.inf) -> None:
        """A worker gets `more` arguments."""
        job = self._copy, model, self._function, self._arguments + more
        self._future = device.builders.submit(_in_worker, *job, seconds=seconds)

    def result(self) -> Any:
        if self._future and not (done := self._future.result()).failure:
            return done.value
        return self._function(self._copy.search(self._model), *self._arguments)


def _in_worker(copy: _Copy, model: Portable, function: Callable[..., Any], arguments: tuple) -> Any:
    return function(copy.search(_loaded(model)), *arguments)


@lru_cache(maxsize=1)
def _loaded(model: Portable) -> CostModel:
    import_quickly(model.module)
    return from_portable(model)


def _favourite(
    search: TaskSearch, effort: float, compiling: tuple[str, Target] | None = None
) -> Candidate:
    program = search.favourites(1, effort)[0]
    if not compiling:
        return Candidate(program)
    compile_kernel = importlib.import_module(compiling[0]).compile_kernel
    return Candidate(program, compiled=compile_kernel(*search.task.paired(program), compiling[1]))


class Favourites:
    """The cost model's first choice for each of a network's tasks."""

    def __init__(self, tasks: Sequence[Task], device: Device, builds: bool) -> None:
        """With `builds` each comes compiled, unless that failed, but unchecked."""
        self._work = sum(task.calls * task.graph.flops for task in tasks)
        self._device, self._builds = device, builds
        self._jobs: dict[str, Callable[[], Candidate]] = {}  # by digest
        self._held: list[tuple[Task, Candidate]] = []

    def begin(self, searches: Sequence[TaskSearch]) -> None:
        if searches:
            self._begin([*map(_Copy.of, searches)], searches[0].model)

    def begin_fresh(
        self, tasks: Sequence[Task], model: CostModel, seed: int, network_weight_bytes: int
    ) -> None:
        """For the searches that these tasks will have if there is no log."""
        machine = machine_of(self._device.target, self._device.threads)
        self._begin(
            [_Copy(task, machine, seed, (), None, network_weight_bytes) for task in tasks], model
        )

    def _begin(self, copies: Sequence[_Copy], model: CostModel) -> None:
        device, new = self._device, [x for x in copies if x.task.graph.digest not in self._jobs]
        builds = self._builds and device.builds_here
        # Few builders are kept busy by what this process evolves, and need not load the model.
        is_worth = len(new) >= _LEAST_TASKS and (not builds or device.builders.size > _FEW_BUILDERS)
        is_worth |= device.target.is_gpu  # whose programs are slow to score
        sent = device.builds_here and is_worth and portable(model)
        for number, copy in enumerate(new):
            job = _Job(copy, model, _favourite, effort_for(copy.task, self._work))
            self._jobs[copy.task.graph.digest] = job.result
            if sent:
                compiling = (device.compiler, device.kernel_target) if builds else None
                job.send(device, sent, compiling, seconds=PATIENT_BUILD_SECONDS)
            elif builds and number < len(new) * (1 - _HELD_SHARE):
                self._build(copy.task, job.result())
            elif builds:
                self._held.append((copy.task, job.result()))

    def _build(self, task: Task, candidate: Candidate) -> None:
        job = "compile_kernel", *task.paired(candidate.program), self._device.kernel_target
        future = self._device.builders.submit(*job, seconds=PATIENT_BUILD_SECONDS)
        self._jobs[task.graph.digest] = lambda: candidate._replace(compiled=future.result().value)

    def of(self, search: TaskSearch) -> Candidate:
        while self._held:
            self._build(*self._held.pop(0))
        return self._jobs[search.task.graph.digest]()


def effort_for(task: Task, network_flops: float) -> float:
    """A quarter of the effort loses about 1% of the score, which a light task can afford."""
    share = task.calls * task.graph.flops / network_flops if network_flops else 1
    return min(max(math.sqrt(share / _FULL_EFFORT_SHARE), _LEAST_EFFORT), 1)


def _evolved(
    search: TaskSearch, population: Sequence[Candidate], count: int, rescore: bool
) -> list[Candidate]:
    search.evolution.adopt(population)
    search.evolution.evolve(count, rescore)
    return search.evolution.population


def evolve(counts: Mapping[Search, int], rescore: bool, device: Device) -> None:
    """The long part of each search's next proposal of so many programs."""
    searches = [each for each in counts if type(each) is TaskSearch]  # others have their own ways
    sent = device.builds_here and len(searches) > 1 and portable(searches[0].model)
    jobs = [
        _Job(_Copy.of(x), x.model, _evolved, x.evolution.population, counts[x], rescore)
        for x in searches
    ]
    if sent:
        for job in jobs:
            job.send(device, sent)
    for search, job in zip(searches, jobs, strict=True):
        search.evolution.adopt(job.result())

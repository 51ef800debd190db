"""Searching and building on many cores. The pools here have more workers than there are cores."""

import os
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from tenset.learning.models.table import load_model, new_model, shipped_model_path
from tenset.measure.device import Device, DeviceOptions, Measurement, _builder_count
from tenset.program.machine import machine_of
from tenset.program.target import parse_target
from tenset.system.pool import Done
from tenset.system.worker import CallFailed
from tenset.tuning.progress import Progress
from tenset.tuning.search_loop import Budget, SearchLoop
from tenset.tuning.spread import Favourites, evolve
from tenset.tuning.task_search import TaskSearch
from tests.models_for_tests import main_task

TARGET = parse_target("llvm -mcpu=core-avx2")
TASKS = [main_task("float[9,16] x", "y = MatMul(x, w)", w=(16, 16 * n)) for n in range(1, 7)]


class Paper(Device):
    """It only notes what it is asked to build and to time, unless it is given real builders."""

    target, threads = TARGET, 4

    def __init__(self, cores=1, builders=None):
        super().__init__(DeviceOptions())
        self.timers, self.built, self.timed = SimpleNamespace(size=1), [], []
        self.builders = builders or SimpleNamespace(size=cores, submit=self.fail)

    def fail(self, *_, **__):
        (future := Future()).set_result(Done(None, CallFailed("Killed"), 0))
        return future

    def build(self, programs, *_):
        self.built += [len(programs)] * bool(programs)
        return [Measurement(message=repr(each)) for each in programs]

    def run(self, graph, built, *_):
        assert all(repr(graph) in each.message for each in built)
        self.timed.append(len(built))
        return [Measurement(latency_seconds=graph.flops * 1e-9) for _ in built]


def searches_with(model, tasks=TASKS):
    return [TaskSearch(at, x, machine_of(TARGET, 4), model, 3) for at, x in enumerate(tasks)]


@pytest.fixture(scope="module")
def model():
    return load_model(shipped_model_path())


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr("tenset.search.evolution._SAMPLES", 16)
    monkeypatch.setattr("tenset.search.evolution._CHILDREN", 4)


def favourites_on(device, model):
    favourites = Favourites(TASKS, device, builds=True)
    favourites.begin(searches := searches_with(model))
    return [*map(favourites.of, searches)]


def test_workers_choose_what_this_process_does_when_they_fail(model, lasting_builder):
    many = SimpleNamespace(size=8, submit=lasting_builder.submit)
    there, here = favourites_on(Paper(builders=many), model), favourites_on(Paper(8), model)
    assert [each.program for each in there] == [each.program for each in here]
    assert all(each.compiled for each in there) and not any(each.compiled for each in here)


def test_a_batch_is_the_same_wherever_it_evolved(model, lasting_builder):
    def proposed(builders):
        searches = searches_with(model, TASKS[:2])
        evolve(dict.fromkeys(searches, 3), False, Paper(builders=builders))
        return [each.propose(3, False) for each in searches]

    assert proposed(lasting_builder) == proposed(None)


class Own:
    processes: set[int] = set()  # noqa: RUF012

    def __init__(self, seed): ...
    def fit(self, *examples): ...
    def state(self): ...
    def restore(self, state): ...

    def predict(self, programs):
        self.processes.add(os.getpid())
        return programs.features.sum(axis=1)


def test_a_users_model_stays_in_this_process(model, brief):
    own = new_model(Own)
    own.feature_list = model.feature_list
    device, jobs = Paper(8), []
    device.builders.submit = lambda job, *_, **__: jobs.append(job) or device.fail()
    assert len(favourites_on(device, own)) == len(TASKS) and Own.processes == {os.getpid()}
    assert jobs == ["compile_kernel"] * len(TASKS)


@pytest.mark.parametrize("trials", [4, 9, 75])
def test_idle_cores_build_other_tasks_batches_within_the_budget(trials, brief):
    searches, device = searches_with(new_model("random")), Paper(32)
    loop = SearchLoop(searches, device, Budget(trials, 4), 0, lambda _: None, Progress())
    assert loop.run(0) == sum(device.timed) == trials
    assert sum(bool(each.trials) for each in searches) == min(trials, len(TASKS))
    assert all(len({x.program for x in each.trials}) == len(each.trials) for each in searches)
    assert device.built[0] == min(trials, 4 * len(TASKS))  # the whole first round at once
    assert len(device.built) < len(device.timed)


def test_few_cores_build_nothing_that_may_go_unused(brief):
    searches, device = searches_with(new_model("random")), Paper(2)
    SearchLoop(searches, device, Budget(60, 4), 0, lambda _: None, Progress()).run(0)
    assert sum(device.built) == sum(device.timed) == 60


@pytest.mark.parametrize(("free_bytes", "count"), [(sys.maxsize, 96), (8 << 30, 10), (0, 1)])
def test_each_core_gets_a_builder_while_memory_lasts(monkeypatch, free_bytes, count):
    monkeypatch.setattr("tenset.measure.device.default_threads", lambda: 96)
    monkeypatch.setattr("tenset.measure.device.available_bytes", lambda: free_bytes)
    assert _builder_count() == count

"""One task's search through a template: a tuner names the configs, and the rest is as usual."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from tenset.errors import InstantiationError
from tenset.learning.features.names import FEATURE_NAMES
from tenset.learning.models.cost_model import CostModel
from tenset.program.machine import Machine
from tenset.program.task import Program, Task
from tenset.records.tuning_log import Trial
from tenset.search.candidate import Candidate
from tenset.search.gpu.estimate import speeds_of
from tenset.templates.config_log import ConfigRecord
from tenset.templates.space import Instance, Template
from tenset.templates.tuners import Described, Tuner
from tenset.tuning.task_search import TaskSearch, features_of, gpu_scores, with_sources

_SEEDS = 2  # configs of other logs that are measured here
_MAX_LEARNT = 512  # and that a tuner's model sees


def describe(
    template: Template,
    machine: Machine,
    model: CostModel | None,
    numbers: Sequence[int],
    network_weight_bytes: int = 0,
) -> Described:
    instances: dict[int, Instance] = {}
    for row, number in enumerate(numbers):
        with suppress(InstantiationError):
            instances[row] = template.instantiate(number)
    task = Task(template.name, {each.program.variant: each.graph for each in instances.values()})
    programs, rows = [each.program for each in instances.values()], list(instances)
    features = np.full((len(numbers), len(FEATURE_NAMES)), np.nan, np.float32)
    features[rows] = features_of(task, machine, programs, network_weight_bytes)
    scores = np.zeros(len(numbers), np.float32)
    if model and model.feature_list and rows:
        scores[rows] = model.predict(with_sources(task, machine, programs, features[rows]))
    if model and machine.gpu and rows:
        speeds = speeds_of(task, machine, programs, network_weight_bytes)
        scores[rows] = gpu_scores(model, speeds, scores[rows])
    return Described(features, np.where(np.isnan(features[:, 0]), np.nan, scores))


def teach(tuner: Tuner, latencies: dict[int, float], describe: partial[Described]) -> None:
    """`latencies` are of one task on one machine. Of too many, it takes some of each rank."""
    numbers = sorted(latencies, key=latencies.__getitem__)
    if numbers := numbers[:: math.ceil(len(numbers) / _MAX_LEARNT) or 1]:
        tuner.learn(describe(numbers), np.array([latencies[number] for number in numbers]))


class TemplateSearch(TaskSearch):
    """Without a trial that works, the task falls back on its sketches, as any other does."""

    def __init__(self, search: TaskSearch, template: Template, tuner: Tuner) -> None:
        self._variants = dict(search.task.variants)  # each new pair of layouts adds one
        task = replace(search.task, variants=self._variants)
        machine, model, weight_bytes = search.machine, search.model, search.network_weight_bytes
        super().__init__(
            search.position, task, machine, model, search.seed, search.trials, weight_bytes
        )
        self.template, self.tuner = template, tuner
        self.configs: dict[Program, int] = {}
        self._describe = partial(
            describe, template, machine, model, network_weight_bytes=weight_bytes
        )
        self._seeds: list[int] = []

    def program_of(self, number: int) -> Program:
        program, graph = self.template.instantiate(number)
        self._variants.setdefault(program.variant, graph)
        self.configs.setdefault(program, number)
        return program

    def recall(self, records: Sequence[ConfigRecord]) -> None:
        """Which configs the earlier trials were."""
        latencies = {trial.program.frozen(): trial.latency_seconds for trial in self.trials}
        for record in records:
            number = self.template.space.find(record.knobs)
            if number is not None and (program := self.program_of(number)) in latencies:
                self.tuner.observe(number, latencies[program])

    def seed_from(self, records: Sequence[ConfigRecord]) -> bool:
        """Returns whether any config fits. Knobs that a record lacks take their first values."""
        by_machine: dict[str, dict[int, float]] = {}
        for record in records:
            if (number := self.template.space.find(record.knobs, defaults=0)) is not None:
                by_machine.setdefault(record.target, {})[number] = record.latency_seconds
        for latencies in by_machine.values():
            teach(self.tuner, latencies, self._describe)
            working = (number for number in latencies if latencies[number] < math.inf)
            self._seeds += sorted(working, key=latencies.__getitem__)[:_SEEDS]
        fits = bool(self._seeds)
        self._seeds = [
            each for each in dict.fromkeys(self._seeds) if each not in self.tuner.measured
        ]
        self.has_starters |= bool(self._seeds)
        return fits

    def _new_candidates(self, count: int, rescore: bool) -> list[Candidate]:
        half = math.ceil(count / 2)
        numbers, self._seeds = self._seeds[:half], self._seeds[half:]
        numbers = [number for number in numbers if number not in self.tuner.measured]
        while numbers := [*dict.fromkeys(numbers + self.tuner.propose(count, self._describe))]:
            new = [Candidate(self.program_of(n), {"config": n}) for n in numbers[:count]]
            if kept := self._within_limits(self.scored(new)):
                return kept
            numbers = []
        return []

    def _within_limits(self, candidates: list[Candidate]) -> list[Candidate]:
        """One that breaks a GPU's costs no trial."""
        if not self.machine.gpu:
            return candidates
        for candidate in (each for each in candidates if math.isnan(each.score)):
            self.tuner.observe(cast(int, candidate.choices["config"]), math.inf)
        return [each for each in candidates if not math.isnan(each.score)]

    def _observe(self, candidate: Candidate, trial: Trial, cause: str) -> None:
        if isinstance(number := candidate.choices.get("config"), int):
            self.tuner.observe(number, trial.latency_seconds)
            self.configs[trial.program] = number

    def record_of(self, trial: Trial, target: str) -> ConfigRecord | None:
        """None for a program that came from a sketch or from another log."""
        if (number := self.configs.get(trial.program.frozen())) is None:
            return None
        result = trial.costs, trial.error, trial.seconds, trial.timestamp
        return self.template.record(number, target, *result)

"""One task's search: propose programs under the cost model, measure them, and keep the best."""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.storage import STACK_LIMIT_BYTES
from tenset.learning.dataset.programs import Examples, Programs, Source, joined, labels_of
from tenset.learning.features.featurize import featurize
from tenset.learning.features.names import FEATURE_NAMES
from tenset.learning.models.cost_model import CostModel
from tenset.measure.measurer import Measurement, Measurer
from tenset.program.machine import Machine
from tenset.program.task import Program, Task
from tenset.records.tuning_log import Trial
from tenset.search.evolution import Evolution, Proposal
from tenset.search.space import Candidate, Space

RIVALS = 4
_SAFE_TILE = (0.49, 0.76)  # of the registers


class Rival(NamedTuple):
    trial: Trial
    compiled: CompiledKernel | None  # None if an earlier run measured it


def features_of(task: Task, machine: Machine, programs: Sequence[Program]) -> np.ndarray:
    """A program that does not fit its graph gets a row of NaN."""
    rows = np.empty((len(programs), len(FEATURE_NAMES)), np.float32)
    for variant in dict.fromkeys(program.variant for program in programs):
        chosen = [row for row, program in enumerate(programs) if program.variant == variant]
        values, errors = featurize(
            task.variants[variant], machine, [programs[row].steps for row in chosen]
        )
        values[[bool(error) for error in errors]] = np.nan
        rows[chosen] = values
    return rows


def with_sources(
    task: Task, machine: Machine, programs: Sequence[Program], features: np.ndarray
) -> Programs:
    return Programs(
        np.nan_to_num(features),
        lambda: [Source(steps, task.variants[variant], machine) for variant, steps in programs],
    )


def examples_of(searches: Sequence["TaskSearch"]) -> Examples:
    """All their trials, for a model to learn from."""
    groups = np.arange(len(searches)).repeat([len(each.trials) for each in searches])
    latencies = np.array([trial.latency_seconds for each in searches for trial in each.trials])
    programs = joined([each.programs_of(each.trials) for each in searches])
    return Examples(programs, labels_of(latencies, groups), groups)


class TaskSearch:
    def __init__(
        self,
        position: int,
        task: Task,
        machine: Machine,
        model: CostModel,
        seed: int,
        earlier: Sequence[Trial] = (),
    ) -> None:
        self.position, self.task, self.model, self.machine = position, task, model, machine
        self.seed, self.trials = seed, list(earlier)
        self.rivals: list[Rival] = []  # the fastest first
        self.space = Space(task, machine, seed + len(earlier))
        self.evolution = Evolution(self.space, self.score, seed, (each.program for each in earlier))
        self._shown = 0  # trials that the model has observed
        self._starters: list[Program] = []
        self._keep([Rival(trial, None) for trial in earlier])

    @property
    def best_seconds(self) -> float:
        return self.rivals[0].trial.latency_seconds if self.rivals else math.inf

    @property
    def trials_without_gain(self) -> int:
        return len(self.trials) - (
            self.trials.index(self.rivals[0].trial) + 1 if self.rivals else 0
        )

    def score(self, programs: Sequence[Program], is_cautious: bool = False) -> np.ndarray:
        features = features_of(self.task, self.machine, programs)

        def column(name: str) -> np.ndarray:
            return 2 ** features[:, FEATURE_NAMES.index(name)] - 1

        scores = self.model.predict(with_sources(self.task, self.machine, programs, features))
        if is_cautious:
            tile, is_matmul = column("statement0.tile"), column("statement0.inner_stride_a") == 0
            scores -= 0.2 * (is_matmul & (tile < _SAFE_TILE[0])) + (tile > _SAFE_TILE[1])
            scores -= column("statement0.tile_pressure") > 1.01
        stack_bytes = column("private_scratch") * self.machine.l1_bytes
        return np.where(stack_bytes < STACK_LIMIT_BYTES * 0.8, scores, np.nan)

    def start_from(self, programs: Sequence[Program]) -> None:
        tried = {trial.program.frozen() for trial in self.trials}
        self._starters = [program for program in programs if program not in tried]
        self.evolution.exclude(self._starters)

    @property
    def has_starters(self) -> bool:
        return bool(self._starters)

    def propose(self, count: int, rescore: bool) -> list[Proposal]:
        """Programs to start from take half of a batch at most: the model's may well be faster."""
        half = math.ceil(count / 2)
        taken, self._starters = self._starters[:half], self._starters[half:]
        scores = self.score(taken).tolist() if taken else []
        proposals = [
            Proposal(Candidate(program, {}), score)
            for program, score in zip(taken, scores, strict=True)
        ]
        if count > len(proposals):
            proposals += self._new_proposals(count - len(proposals), rescore)
        return proposals

    def _new_proposals(self, count: int, rescore: bool) -> list[Proposal]:
        return self.evolution.propose(count, rescore)

    def favourites(self, count: int) -> list[Program]:
        """Programs to use unmeasured, perhaps on a machine unlike the one that the model knows. So
        their accumulators must be many enough to hide latency, and few enough not to spill."""
        tried = (trial.program for trial in self.trials)
        evolution = Evolution(self.space, partial(self.score, is_cautious=True), count, tried)
        programs = [proposal.candidate.program for proposal in evolution.propose(count)]
        return programs or [self.space.sample().program]  # the features may not fit its indices

    def sample(self, count: int) -> list[Proposal]:
        """Programs drawn at random, whatever the model thinks of them."""
        candidates = [self.space.sample() for _ in range(count)]
        scores = self.score([candidate.program for candidate in candidates]).tolist()
        return [
            Proposal(*pair)
            for pair in zip(candidates, scores, strict=True)
            if not math.isnan(pair[1])
        ]

    def measure(
        self, proposals: Sequence[Proposal], measurer: Measurer, network_weight_bytes: int
    ) -> list[tuple[Trial, str]]:
        """The new trials, each with the cause of its failure if it failed."""
        programs = [proposal.candidate.program for proposal in proposals]
        gauge = next(
            (
                Measurement(compiled, trial.latency_seconds)
                for trial, compiled in self.rivals
                if compiled
            ),
            None,
        )
        results = measurer.measure(self.task, programs, network_weight_bytes, gauge)
        new = []
        for proposal, result in zip(proposals, results, strict=True):
            trial = Trial(
                self.position,
                proposal.candidate.program,
                (result.latency_seconds,),
                int(result.error),
                round(result.seconds, 3),
                round(time.time(), 1),
                None if math.isnan(proposal.score) else round(proposal.score, 4),
            )
            self._observe(proposal, trial)
            self._keep([Rival(trial, result.compiled)])
            self.trials.append(trial)
            new.append((trial, result.message))
        return new

    def _observe(self, proposal: Proposal, trial: Trial) -> None:
        self.evolution.observe(proposal, trial.latency_seconds)

    def show_new_trials(self) -> None:
        """To the model, for its next update."""
        new, self._shown = self.trials[self._shown :], len(self.trials)
        if new:
            latencies = np.array([trial.latency_seconds for trial in new])
            self.model.observe(self.programs_of(new), latencies, [self.position] * len(new))

    def programs_of(self, trials: Sequence[Trial]) -> Programs:
        programs = [trial.program for trial in trials]
        features = features_of(self.task, self.machine, programs)
        return with_sources(self.task, self.machine, programs, features)

    def _keep(self, rivals: Sequence[Rival]) -> None:
        working = [
            each for each in (*self.rivals, *rivals) if each.trial.latency_seconds < math.inf
        ]
        self.rivals = sorted(working, key=lambda each: each.trial.latency_seconds)[:RIVALS]

"""One task's search: propose programs under the cost model, measure them, and keep the best."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from tenset.backend.storage import STACK_LIMIT_BYTES
from tenset.learning.dataset.programs import Examples, Programs, Source, joined, labels_of
from tenset.learning.features.estimate.reading import column
from tenset.learning.features.featurize import featurize
from tenset.learning.features.names import FEATURE_NAMES
from tenset.learning.models.cost_model import CostModel
from tenset.measure.device import Device, Measurement
from tenset.program.machine import Machine
from tenset.program.task import Program, Task
from tenset.records.tuning_log import Trial
from tenset.search.candidate import Candidate
from tenset.search.evolution import Evolution
from tenset.search.gpu.estimate import speeds_of
from tenset.search.narrowing import Narrowing
from tenset.search.space import Space

_FINALISTS = 4
_LEAST_PREDICTION = 1e-3
_GIVE_UP_AFTER = 24  # failures of a task without any success


def features_of(
    task: Task, machine: Machine, programs: Sequence[Program], network_weight_bytes: int = 0
) -> np.ndarray:
    """A program that does not fit its graph gets a row of NaN."""
    rows = np.empty((len(programs), len(FEATURE_NAMES)), np.float32)
    for variant in dict.fromkeys(program.variant for program in programs):
        chosen = [row for row, program in enumerate(programs) if program.variant == variant]
        steps = [programs[row].steps for row in chosen]
        values, errors = featurize(
            task.variants[variant], machine, steps, True, network_weight_bytes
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


def programs_for(
    task: Task, machine: Machine, programs: Sequence[Program], network_weight_bytes: int = 0
) -> Programs:
    features = features_of(task, machine, programs, network_weight_bytes)
    return with_sources(task, machine, programs, features)


def gpu_scores(model: CostModel, speeds: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """A model learns a GPU's records without the estimate's `speeds`, so the two count alike."""
    if model.name == "random":
        return np.where(np.isnan(speeds), np.nan, predictions)
    if model.name == "analytical":
        return speeds
    return np.sqrt(speeds * np.maximum(predictions, _LEAST_PREDICTION))


def examples_of(searches: Sequence["TaskSearch"]) -> Examples:
    """All their trials, for a model to learn from."""
    groups = np.arange(len(searches)).repeat([len(each.trials) for each in searches])
    latencies = np.array([trial.latency_seconds for each in searches for trial in each.trials])
    programs = joined([each.programs_of(each.trials) for each in searches])
    return Examples(programs, labels_of(latencies, groups), groups)


class Search:
    """What the search loop drives. A subclass says where candidates come from."""

    has_starters = False  # candidates from other logs, which wait to be measured

    def __init__(self, position: int, task: Task, earlier: Sequence[Trial] = ()) -> None:
        self.position, self.task, self.trials = position, task, list(earlier)
        self.finalists: list[Candidate] = []  # the fastest first
        self.trials_without_gain = 0
        self._is_allowed: Callable[[Program], bool] = lambda program: True
        for trial in earlier:
            self.keep(Candidate(trial.program, trial=trial))

    @property
    def best_seconds(self) -> float:
        return self.finalists[0].latency_seconds if self.finalists else math.inf

    def patience(self, early_stopping: float) -> float:
        """How many more trials it may take without a gain."""
        return (early_stopping if self.finalists else _GIVE_UP_AFTER) - self.trials_without_gain

    def propose(self, count: int, rescore: bool) -> list[Candidate]:
        """None once the space has run out. `rescore` says that the cost model has changed."""
        raise NotImplementedError

    def measure(
        self, candidates: Sequence[Candidate], device: Device, network_weight_bytes: int
    ) -> list[tuple[Trial, str]]:
        """The new trials, each with the cause of its failure if it failed."""
        results, new = self._results(candidates, device, network_weight_bytes), []
        for candidate, result in zip(candidates, results, strict=True):
            trial = Trial(
                self.position,
                candidate.program,
                (result.latency_seconds,),
                int(result.error),
                round(result.seconds, 3),
                round(time.time(), 1),
                None if math.isnan(candidate.score) else round(candidate.score, 4),
            )
            self._observe(candidate, trial, result.message)
            self.keep(candidate._replace(trial=trial, compiled=result.compiled))
            self.trials.append(trial)
            new.append((trial, result.message))
        return new

    def _results(
        self, candidates: Sequence[Candidate], device: Device, network_weight_bytes: int
    ) -> list[Measurement]:
        built = (each for each in self.finalists if each.compiled)
        baseline = next((Measurement(each.compiled, each.latency_seconds) for each in built), None)
        programs = [self.task.paired(each.program) for each in candidates]
        return device.measure(self.task.graph, programs, network_weight_bytes, baseline)

    def _observe(self, candidate: Candidate, trial: Trial, cause: str) -> None:
        raise NotImplementedError

    def keep(self, measured: Candidate) -> None:
        is_gain = measured.latency_seconds < self.best_seconds
        self.trials_without_gain = 0 if is_gain else self.trials_without_gain + 1
        if measured.latency_seconds < math.inf and self._is_allowed(measured.program):
            ranked = sorted([*self.finalists, measured], key=lambda each: each.latency_seconds)
            self.finalists = ranked[:_FINALISTS]


class TaskSearch(Search):
    """Evolves the programs of the sketch rules under a cost model."""

    def __init__(
        self,
        position: int,
        task: Task,
        machine: Machine,
        model: CostModel,
        seed: int,
        earlier: Sequence[Trial] = (),
        network_weight_bytes: int = 0,
    ) -> None:
        """A small network's weights stay in a cache, and so favour other programs."""
        super().__init__(position, task, earlier)
        self.network_weight_bytes = network_weight_bytes
        self.model, self.machine, self.seed = model, machine, seed
        self.space = Space(task, machine, seed + len(earlier))
        self.evolution = Evolution(self.space, self.score, seed, (each.program for each in earlier))
        self._shown = 0  # trials that the model has observed
        self._starters: list[Program] = []

    def narrow(self, narrowing: Narrowing) -> None:
        self.space.narrowed = narrowing
        self.evolution.forget()

    def keep_only(self, is_allowed: Callable[[Program], bool]) -> None:
        """As finalists, from now on."""
        self._is_allowed = is_allowed
        earlier = {each.program.frozen(): each for each in self.finalists}
        ranked = sorted(self.trials, key=lambda trial: trial.latency_seconds)
        allowed = (x for x in ranked if x.latency_seconds < math.inf and is_allowed(x.program))
        self.finalists = [
            earlier.get(trial.program.frozen(), Candidate(trial.program, trial=trial))
            for trial in islice(allowed, _FINALISTS)
        ]

    def score(self, programs: Sequence[Program]) -> np.ndarray:
        if self.machine.gpu:
            return self._gpu_score(programs)
        features = features_of(self.task, self.machine, programs, self.network_weight_bytes)
        scores = self.model.predict(with_sources(self.task, self.machine, programs, features))
        stack_bytes = column(features, "private_scratch") * self.machine.l1_bytes
        return np.where(stack_bytes < STACK_LIMIT_BYTES * 0.8, scores, np.nan)

    def _gpu_score(self, programs: Sequence[Program]) -> np.ndarray:
        about = self.task, self.machine, programs, self.network_weight_bytes
        speeds = speeds_of(*about)
        if self.model.name == "analytical":  # which needs no features then
            return speeds
        return gpu_scores(self.model, speeds, self.model.predict(programs_for(*about)))

    def scored(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        scores = self.score([each.program for each in candidates]).tolist() if candidates else []
        return [each._replace(score=score) for each, score in zip(candidates, scores, strict=True)]

    def start_from(self, programs: Sequence[Program]) -> None:
        tried = {trial.program.frozen() for trial in self.trials}
        self._starters = [program for program in programs if program not in tried]
        self.has_starters |= bool(self._starters)
        self.evolution.exclude(self._starters)

    def propose(self, count: int, rescore: bool) -> list[Candidate]:
        """Programs to start from take half of a batch at most: the model's may well be faster."""
        half = math.ceil(count / 2)
        presumed = {} if self.trials else {each.program: each for each in self.space.presumed()}
        if presumed:
            self._starters = [*dict.fromkeys([*presumed, *self._starters])]
            self.evolution.exclude(presumed)
        taken, self._starters = self._starters[:half], self._starters[half:]
        new = self._new_candidates(count - len(taken), rescore) if count > len(taken) else []
        return self.scored([presumed.get(each, Candidate(each)) for each in taken]) + new

    def _new_candidates(self, count: int, rescore: bool) -> list[Candidate]:
        return self.evolution.propose(count, rescore)

    def favourites(self, count: int, effort: float = 1) -> list[Program]:
        """Programs to use unmeasured."""
        tried = [trial.program.frozen() for trial in self.trials]
        presumed = [each.program for each in self.space.presumed() if each.program not in tried]
        if count == 1 and presumed:
            return presumed[:1]
        evolution = Evolution(self.space, self.score, count, tried)
        programs = [each.program for each in evolution.propose(count, effort=effort)]
        return programs or [self.space.sample().program]  # the features may not fit its indices

    def sample(self, count: int) -> list[Candidate]:
        """Programs drawn at random, whatever the model thinks of them."""
        drawn = self.scored([self.space.sample() for _ in range(count)])
        return [each for each in drawn if not math.isnan(each.score)]

    def _observe(self, candidate: Candidate, trial: Trial, cause: str) -> None:
        self.evolution.observe(candidate, trial.latency_seconds)

    def show_new_trials(self) -> None:
        """To the model, for its next update."""
        new, self._shown = self.trials[self._shown :], len(self.trials)
        if new:
            latencies = np.array([trial.latency_seconds for trial in new])
            self.model.observe(self.programs_of(new), latencies, [self.position] * len(new))

    def programs_of(self, trials: Sequence[Trial]) -> Programs:
        programs = [trial.program for trial in trials]
        return programs_for(self.task, self.machine, programs, self.network_weight_bytes)

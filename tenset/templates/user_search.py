"""The search of a `tenset.Tuner`: a user's template, some of whose configs give no program."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from tenset.errors import InstantiationError
from tenset.measure.device import Device, Measurement
from tenset.program.graph import ComputeGraph
from tenset.program.task import DIRECT, Program, Task
from tenset.records.record import MeasureErrorNo
from tenset.records.tuning_log import Trial
from tenset.search.candidate import Candidate
from tenset.templates.space import Template
from tenset.tuning.task_search import Search


class UserSearch(Search):
    def __init__(
        self,
        template: Template,
        graph: ComputeGraph,
        next_configs: Callable[[int], list[int]],
        observe: Callable[[int, Trial, str], None],
    ) -> None:
        """`observe` gets each config's number, its trial and the cause of its failure."""
        self._variants = {DIRECT: graph}
        super().__init__(0, Task(template.name, self._variants))
        self._template, self._next_configs, self._tell = template, next_configs, observe

    def go_on_from(self, number: int, latency_seconds: float, device: Device) -> None:
        """The best config so far, which new ones are timed beside."""
        with suppress(InstantiationError):
            program, graph = self._template.instantiate(number)
            trial = Trial(0, program, (latency_seconds,), 0, 0, 0)
            (built,) = device.build([(graph, program.steps)])
            self.keep(Candidate(program, trial=trial, compiled=built.compiled))

    def patience(self, early_stopping: float) -> float:
        return early_stopping - self.trials_without_gain  # however many configs fail

    def propose(self, count: int, rescore: bool) -> list[Candidate]:
        return [*map(self._candidate, self._next_configs(count))]

    def _candidate(self, number: int) -> Candidate:
        try:
            program, graph = self._template.instantiate(number)
        except InstantiationError as error:
            return Candidate(Program(DIRECT, ()), {"config": number, "refusal": str(error)})
        self._variants[program.variant] = graph
        return Candidate(program, {"config": number})

    def _results(
        self, candidates: Sequence[Candidate], device: Device, network_weight_bytes: int
    ) -> list[Measurement]:
        valid = [each for each in candidates if "refusal" not in each.choices]
        results = iter(super()._results(valid, device, network_weight_bytes))
        error = MeasureErrorNo.INSTANTIATION_ERROR
        return [
            Measurement(error=error, message=str(each.choices["refusal"]))
            if "refusal" in each.choices
            else next(results)
            for each in candidates
        ]

    def _observe(self, candidate: Candidate, trial: Trial, cause: str) -> None:
        self._tell(cast(int, candidate.choices["config"]), trial, cause)

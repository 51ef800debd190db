"""`tune` with templates: tuners search the tasks that have one, and the graph tuner may choose each
node's layouts. Without those flags it searches sketches, and only honours what logs hold."""

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from tenset.measure.device import Device
from tenset.program.graph import ComputeGraph
from tenset.program.operators.blocked import is_relaid
from tenset.records.record import Record
from tenset.records.tuning_log import Trial
from tenset.search.candidate import Candidate
from tenset.templates.built_in import template_for, workload_of
from tenset.templates.config_log import FORMAT, ConfigRecord, parse_config_record, target_text
from tenset.templates.conv2d import blocked_variant
from tenset.templates.graph_tuner import tune_graph
from tenset.templates.kernel_log import (
    append_configs,
    kernel_log_of,
    recall_configs,
    write_graph_log,
)
from tenset.templates.table import TUNERS
from tenset.templates.template_search import TemplateSearch
from tenset.templates.transforms import Transforms, lay_out
from tenset.tuning.choose import Chosen
from tenset.tuning.history import History
from tenset.tuning.loaded import LoadedLogs
from tenset.tuning.options import Options
from tenset.tuning.progress import Progress
from tenset.tuning.result import Result
from tenset.tuning.run_log import RunLog
from tenset.tuning.search import Searched
from tenset.tuning.strategy import Strategy
from tenset.tuning.task_search import TaskSearch

_GRAPH_TASK_SECONDS = 0.5


class TemplateStrategy(Strategy):
    def __init__(self, options: Options, log: RunLog, progress: Progress) -> None:
        self._configs: dict[Hashable, list[ConfigRecord]] = {}  # of the loaded logs
        super().__init__(options, log, progress, FORMAT._replace(parse=self._load))
        self.task_seconds = _GRAPH_TASK_SECONDS if options.graph_tuner else 0
        self._solver: str | None = None
        self._graph_log: Path | None = None

    def _load(self, line: bytes) -> Record:
        kind = "cuda" if self.options.is_for_gpu else "llvm"
        if (config := parse_config_record(line)).target.startswith(kind):
            self._configs.setdefault(workload_of(config.template, config.args), []).append(config)
        return config.as_record()

    @property
    def _target(self) -> str:
        return target_text(self.log.task_file.target, self.log.task_file.cores)

    @property
    def _kernel_log(self) -> Path | None:
        path = self.log.path and kernel_log_of(self.log.path)
        return path if path and path.exists() else None

    def variant_of(self, graph: ComputeGraph, name: str) -> ComputeGraph | None:
        return blocked_variant(graph, name)

    def searches(self, of_sketches: list[TaskSearch], history: History) -> list[TaskSearch]:
        options, searches = self.options, list(of_sketches)
        for at, search in enumerate(searches if options.tuner or options.graph_tuner else ()):
            if template := template_for(search.task, search.machine):
                make = TUNERS[options.tuner or "random"]
                tuner = make(template.space, options.seed * len(searches) + at)
                searches[at] = TemplateSearch(search, template, tuner)
        if self._kernel_log:
            recall_configs(self._kernel_log, searches, history.digests)
            if options.continue_tuning and not options.tuner:
                self.progress.note(
                    f"{self.log.path}: was tuned with templates, but this run searches sketches; "
                    "give --tuner and --graph-tuner again to go on as before"
                )
        if self._configs and not any(isinstance(each, TemplateSearch) for each in searches):
            self.progress.note("AutoTVM's configs seed only templates; add --tuner xgb to use them")
        return searches

    def start_from(self, loaded: LoadedLogs, search: TaskSearch) -> bool:
        """Its own task's configs, or else those of the same operator on the same shapes."""
        fits = super().start_from(loaded, search)
        if isinstance(search, TemplateSearch):
            template = search.template
            alike = self._configs.get(workload_of(template.name, template.args), [])
            fits |= search.seed_from([c for c in alike if c.kwargs == template.kwargs] or alike)
        return fits

    def record(self, searches: Sequence[TaskSearch], trials: Sequence[Trial]) -> None:
        assert self.log.path
        append_configs(self.log.path, searches, trials, self._target)
        super().record(searches, trials)

    def winners(
        self, searched: Searched, finalists: Sequence[Sequence[Candidate]], device: Device
    ) -> list[Candidate]:
        """A mix of layouts would need other transforms."""
        if any(is_relaid(each.kernel.graph) for own in finalists for each in own):
            return [own[0] for own in finalists]
        return super().winners(searched, finalists, device)

    def arranged(self, chosen: Chosen, device: Device) -> Chosen:
        """With the transforms between layouts. Without a graph tuner, the winners stay."""
        searched, imported, winners = chosen.searched, chosen.imported, chosen.winners
        solver = self.options.graph_tuner
        if not (solver or any(is_relaid(each.kernel.graph) for each in winners)):
            return chosen
        positions = {task.graph.digest: position for position, task in enumerate(imported.tasks)}
        owners = [positions[node.graph.digest] for node in imported.network.nodes]
        by_node, transforms = [winners[owner] for owner in owners], Transforms(device)
        if solver:
            by_node, self._solver = tune_graph(
                chosen, owners, solver, device, transforms, self.progress
            )
            if self.log.path:
                trials = [each.trial for each in by_node if each.trial]
                self._graph_log = write_graph_log(
                    self.log.path, searched.searches, trials, self._target
                )
        seconds: list[list[float]] = [[] for _ in winners]
        for owner, each in zip(owners, by_node, strict=True):
            seconds[owner].append(each.latency_seconds)
        imported, winners, count, total = lay_out(imported, by_node, transforms)
        if count:
            self.progress.say(f"Layout transforms: {count}, in {total * 1e3:.3f} ms")
        return Chosen(searched, imported, winners, [*map(statistics.fmean, seconds)], total)

    def amended(self, result: Result) -> Result:
        return replace(
            result,
            tuner=self.options.tuner and self.options.tuner.removesuffix("-rank"),
            graph_tuner=self._solver,
            kernel_log=str(self._kernel_log) if self._kernel_log else None,
            graph_log=str(self._graph_log) if self._graph_log else None,
        )

"""Where a run's programs come from, and how its tasks' finalists become one network."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tenset.frontend.network import Network
from tenset.measure.device import Device
from tenset.program.graph import ComputeGraph
from tenset.program.task import Task
from tenset.records.folders import find_logs
from tenset.records.scan import OtherFormat
from tenset.records.tuning_log import Trial
from tenset.search.candidate import Candidate
from tenset.tuning.history import History
from tenset.tuning.imported import usable_tasks
from tenset.tuning.loaded import LoadedLogs
from tenset.tuning.mixes import best_mix
from tenset.tuning.options import Options
from tenset.tuning.progress import Progress
from tenset.tuning.run_log import RunLog
from tenset.tuning.scorer import model_for
from tenset.tuning.spread import Favourites
from tenset.tuning.task_search import TaskSearch

if TYPE_CHECKING:
    from tenset.tuning.choose import Chosen
    from tenset.tuning.result import Result
    from tenset.tuning.search import Searched


class Strategy:
    """This one searches the sketches, and needs few of the hooks that templates use."""

    task_seconds = 0.0  # of a time budget, kept for each task in `arranged`

    def __init__(
        self, options: Options, log: RunLog, progress: Progress, other: OtherFormat | None = None
    ) -> None:
        """Reads the cost model and the logs to start from, so that a bad one fails at once."""
        self.options, self.log, self.progress = options, log, progress
        self.model = model_for(options, progress)
        self.loaded = LoadedLogs(find_logs(options.load_log), other) if options.load_log else None
        self.head_start: Favourites | None = None

    def begin(self, network: Network, tasks: Sequence[Task], device: Device) -> None:
        """Where no trial will have a say, the workers need not wait for the import's check."""
        options = self.options
        if not (options.trials or options.continue_tuning or options.eval_only):
            self.head_start = Favourites(tasks, device, builds=True)
            usable = usable_tasks(network, tasks)
            self.head_start.begin_fresh(usable, self.model, options.seed, network.weight_bytes)

    def variant_of(self, graph: ComputeGraph, name: str) -> ComputeGraph | None:
        """One that its searches may have added to a task."""
        return None

    def searches(self, of_sketches: list[TaskSearch], history: History) -> list[TaskSearch]:
        return of_sketches

    def start_from(self, loaded: LoadedLogs, search: TaskSearch) -> bool:
        """Returns whether anything in them fits."""
        task, machine = search.task, search.machine
        programs = loaded.programs_for(task, machine) or loaded.resized_for(
            task, machine, search.space
        )
        search.start_from(programs)
        return bool(programs)

    def record(self, searches: Sequence[TaskSearch], trials: Sequence[Trial]) -> None:
        self.log.append(trials, [each.task for each in searches])

    def winners(
        self, searched: "Searched", finalists: Sequence[Sequence[Candidate]], device: Device
    ) -> list[Candidate]:
        """After new trials. Each task's finalists have the fastest first."""
        if self.options.search_type == "random":
            return best_mix(searched, finalists, device, self.options.seed, self.progress)
        return [each[0] for each in finalists]

    def arranged(self, chosen: "Chosen", device: Device) -> "Chosen":
        """With kernels whose buffers fit together."""
        return chosen

    def amended(self, result: "Result") -> "Result":
        return result

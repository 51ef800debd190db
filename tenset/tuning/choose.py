"""Phase 3. From each task's trials to one checked kernel for it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tenset.backend.cuda.plan import GpuKernel
from tenset.errors import TensetError
from tenset.measure.device import PATIENT_BUILD_SECONDS, Device, Measurement
from tenset.program.graph import ComputeGraph
from tenset.records.tuning_log import Trial, append_winners
from tenset.search.candidate import Candidate
from tenset.tuning.imported import Imported
from tenset.tuning.open_search import OpenSearch
from tenset.tuning.search import Searched
from tenset.tuning.spread import Favourites
from tenset.tuning.strategy import Strategy
from tenset.tuning.task_search import TaskSearch

_CLOSE = 1.2  # a finalist within this of the best may win when they are timed again
_RETIMING_ROUNDS = 8
_FAVOURITES = (4, 16)  # of the cost model, in each further attempt to find a kernel that works


@dataclass(frozen=True)
class Chosen:
    searched: Searched
    imported: Imported  # the search's, unless the strategy has added nodes
    winners: list[Candidate]  # by its tasks; all are built. A network that is not fixed has none
    task_seconds: list[float]  # by the search's tasks
    other_seconds: float = 0  # of the added nodes


def choose_phase(searched: Searched, strategy: Strategy, device: Device) -> Chosen:
    imported, searches, log = searched.imported, searched.searches, strategy.log
    if searched.open_search:
        return _chosen_points(searched, searched.open_search, strategy, device)
    if searched.new_trials and log.path:
        strategy.progress.note("Timing the finalists again, and building the network")
        finalists = [
            retimed(search.task.graph, each, device, imported.weight_bytes)
            for search, each in zip(searches, built_finalists(searches, device), strict=True)
        ]
        winners = strategy.winners(searched, finalists, device)
        append_winners(log.path, log.task_file, [each.trial for each in winners if each.trial])
    else:
        working = built_finalists(searches, device, searched.history.best, strategy.head_start)
        winners = [each[0] for each in working]
    seconds = [each.latency_seconds for each in winners]
    return strategy.arranged(Chosen(searched, imported, winners, seconds), device)


def _chosen_points(
    searched: Searched, search: OpenSearch, strategy: Strategy, device: Device
) -> Chosen:
    """If a winner does not compile for all sizes, the next is chosen as the kernels are built."""
    imported, log = searched.imported, strategy.log
    if searched.new_trials and log.path:
        strategy.progress.note("Timing the finalists again, and building the network")
        measured = [each for each in searched.searches if each.finalists]
        for own, finalists in zip(measured, built_finalists(measured, device), strict=True):
            if len(finalists) > 1:
                finalists = retimed(own.task.graph, finalists, device, imported.weight_bytes)
            search.winners[own] = finalists[0]
        trials = (search.winners[own].trial for own in measured)
        append_winners(log.path, log.task_file, [trial for trial in trials if trial])
    seconds = [
        search.winners[own].latency_seconds if own in search.winners else own.best_seconds
        for own in searched.searches
    ]
    _choose_unmeasured(search, device)
    return Chosen(searched, imported, [], seconds)


def _choose_unmeasured(search: OpenSearch, device: Device) -> None:
    """The leaders first, since their followers keep to their panels."""
    points, leaders = search.tasks.points, search.tasks.leaders
    every = [*dict.fromkeys(search.of(point) for own in points.values() for point in own)]
    first = {search.of(point) for point in leaders.values()}
    favourites = Favourites([each.task for each in every], device, builds=False)
    for wave in ([x for x in every if x in first], [x for x in every if x not in first]):
        for own in wave:
            search.settle(own)
        favourites.begin(wave := [x for x in wave if not (x.finalists or x in search.winners)])
        search.winners.update({own: favourites.of(own) for own in wave})


def built_finalists(
    searches: Sequence[TaskSearch],
    device: Device,
    logged: Mapping[int, Trial] | None = None,
    favourites: Favourites | None = None,
) -> list[list[Candidate]]:
    """For each task, its close finalists, or only its `logged` winner; each built and checked here.

    A task without a successful trial gets the cost model's best program that works.
    """
    wanted = [_wanted(search, logged) for search in searches]
    working = [[each for each in own if each.compiled] for own in wanted]
    causes: dict[int, str] = defaultdict(str)
    spilling: dict[int, list[Candidate]] = defaultdict(list)  # used only if the next few spill too

    def check(at: int, candidate: Candidate, built: Measurement) -> None:
        (result,) = device.run(searches[at].task.graph, [built], 0, rounds=0)
        causes[at] = result.message
        if result.compiled:
            kernel = result.compiled.kernel
            spills = isinstance(kernel, GpuKernel) and kernel.spilled_bytes and not candidate.trial
            (spilling if spills else working)[at].append(
                candidate._replace(compiled=result.compiled)
            )

    def build_and_check(candidates: Iterable[tuple[int, Candidate]]) -> None:
        pending = []
        for at, candidate in candidates:
            if candidate.compiled:  # nothing is timed, so the workers go on meanwhile
                check(at, candidate, Measurement(candidate.compiled))
            else:
                pending.append((at, candidate))
        programs = [searches[at].task.paired(each.program) for at, each in pending]
        built = device.build(programs, timeout=PATIENT_BUILD_SECONDS)
        for (at, candidate), result in zip(pending, built, strict=True):
            check(at, candidate, result)

    def lacking() -> list[tuple[int, TaskSearch]]:
        return [(at, search) for at, search in enumerate(searches) if not working[at]]

    build_and_check((at, x) for at, own in enumerate(wanted) for x in own if not x.compiled)
    favourites = favourites or Favourites([each.task for each in searches], device, builds=True)
    favourites.begin([search for _, search in lacking()])
    build_and_check((at, favourites.of(search)) for at, search in lacking())
    for count in _FAVOURITES:
        for _, search in lacking() if count == _FAVOURITES[-1] else ():
            device.use_activations(search.task.graph)  # the fault may be with the random inputs
        build_and_check((at, Candidate(x)) for at, own in lacking() for x in own.favourites(count))
        for at, _ in lacking():
            working[at] = spilling[at]
    for at, search in enumerate(searches):
        if not working[at]:
            raise TensetError(
                f"no program for {search.task.name} works ({causes[at]}); "
                "if it ran out of time, raise the run timeout"
            )
    return working


def _wanted(search: TaskSearch, logged: Mapping[int, Trial] | None) -> list[Candidate]:
    if logged is None:
        limit = _CLOSE * search.best_seconds
        return [each for each in search.finalists if each.latency_seconds <= limit]
    if (best := logged.get(search.position)) and best.program.variant in search.task.variants:
        return [Candidate(best.program, trial=best)]
    return search.finalists[:1]


def retimed(
    graph: ComputeGraph, finalists: Sequence[Candidate], device: Device, network_weight_bytes: int
) -> list[Candidate]:
    """Timed again in one batch, since the fastest of many trials was partly lucky. The fastest of
    this timing comes first."""
    built = [Measurement(each.compiled) for each in finalists if each.trial]
    results = device.run(graph, built, network_weight_bytes, _RETIMING_ROUNDS)
    again = [
        each._replace(trial=replace(each.trial, costs=(result.latency_seconds,)))
        for each, result in zip(finalists, results, strict=False)
        if each.trial and not result.error
    ]
    return sorted(again, key=lambda each: each.latency_seconds) or list(finalists)

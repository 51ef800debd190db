"""The search of a network that is not fixed. All programs that read one weight must agree on its
layout. So *leaders* are searched first, and their *followers* keep to the best one's panels."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tenset.program.task import Program, Task
from tenset.search.candidate import Candidate
from tenset.search.narrowing import Narrowing, Panels, panels_of
from tenset.tuning.open_tasks import OpenTasks, Point, has_open_loops
from tenset.tuning.task_search import TaskSearch

_FOLLOWERS_SHARE = 0.25, 0.5  # of the trials: the least and the most
_FAVOURITES = 1, 8  # of the cost model, in each attempt to find a program that will do


class OpenSearch:
    def __init__(
        self,
        tasks: OpenTasks,
        searches: Sequence[TaskSearch],
        unlogged: Callable[[Task], TaskSearch],
    ) -> None:
        """`searches` are those of its tasks. A point that no sample reaches gets an `unlogged` one,
        which is never measured."""
        self.tasks = tasks
        self._searches = {search.task.graph.digest: search for search in searches}
        points = [point for own in tasks.points.values() for point in own]
        for point in points:
            if point.task.graph.digest not in self._searches:
                self._searches[point.task.graph.digest] = unlogged(point.task)
        self._is_open = {self.of(point) for point in points if has_open_loops(point.graph)}
        leading = {self.of(leader) for leader in tasks.leaders.values()}
        self._leader_of = {
            self.of(point): self.of(tasks.leaders[point.graph])
            for point in points
            if point.graph in tasks.leaders and self.of(point) not in leading
        }
        self.first = [search for search in searches if search not in self._leader_of]
        self.followers = [search for search in searches if search in self._leader_of]
        self.winners: dict[TaskSearch, Candidate] = {}  # that stand, whatever the finalists say
        self._panels: dict[TaskSearch, Panels] = {}
        for search in self._searches.values():
            self._narrow(search)

    @property
    def followers_share(self) -> float:
        share = len(self.followers) / (len(self.first) + len(self.followers) or 1)
        return min(max(share, _FOLLOWERS_SHARE[0]), _FOLLOWERS_SHARE[1]) if share else 0

    def of(self, point: Point) -> TaskSearch:
        return self._searches[point.task.graph.digest]

    def settle(self, search: TaskSearch) -> None:
        """If it is a follower, then from now on it and its leader have the same panels."""
        if (leader := self._leader_of.get(search)) and search not in self._panels:
            if leader not in self._panels:
                best = next(self.ranked(leader))
                self._restrict(leader, panels_of(*leader.task.paired(best.program)))
                self.winners[leader] = best
            self._restrict(search, self._panels[leader])

    def _restrict(self, search: TaskSearch, panels: Panels) -> None:
        self._panels[search] = panels
        self._narrow(search)
        search.keep_only(partial(self.fits, search))

    def _narrow(self, search: TaskSearch) -> None:
        is_open, panels = search in self._is_open, self._panels.get(search)
        search.narrow(Narrowing(search.task, search.machine, is_open, panels))

    def fits(self, search: TaskSearch, program: Program) -> bool:
        panels = self._panels.get(search)
        return not panels or panels_of(*search.task.paired(program)).layouts == panels.layouts

    def ranked(self, search: TaskSearch) -> Iterator[Candidate]:
        """The best first. Those that would need a second copy of a weight come last."""
        self.settle(search)
        misfits = []
        for candidate in self._candidates(search):
            if self.fits(search, candidate.program):
                yield candidate
            else:
                misfits.append(candidate)
        yield from misfits

    def _candidates(self, search: TaskSearch) -> Iterator[Candidate]:
        if search in self.winners:
            yield self.winners[search]
        yield from search.finalists
        for count in _FAVOURITES:
            favourites = [*map(Candidate, search.favourites(count))]
            self.winners.setdefault(search, favourites[0])  # other points may have the same task
            yield from favourites

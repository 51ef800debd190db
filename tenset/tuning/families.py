"""From the programs of a network's points to a family of kernels for each of its graphs."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from itertools import islice
from typing import NamedTuple

from tenset.backend.family import Family, Version
from tenset.backend.tied import Tie, reading_panels, tie_of, wanting_panels
from tenset.errors import TensetError
from tenset.measure.device import PATIENT_BUILD_SECONDS, Device
from tenset.program.graph import ComputeGraph
from tenset.program.operators.contraction import contraction_of
from tenset.program.size import at_most, is_open, value_of
from tenset.program.steps import Steps
from tenset.program.target import Target
from tenset.system.pool import Done
from tenset.tuning.open_search import OpenSearch
from tenset.tuning.open_tasks import Point, Sizes, extents_of

_ATTEMPTS = 4
_SHARED_WORK = 1 << 13  # elements; less takes no longer than waking a thread
_TERMS_PER_ELEMENT = 16  # of a product, which take as long as one element of other work


class _Order(NamedTuple):
    """For one kernel."""

    graph: ComputeGraph
    steps: Steps
    sizes: Sizes | None = None
    is_general: bool = False


class _Build:
    """The first of some orders that compiles. It begins at once, beside the choice of others."""

    def __init__(
        self, orders: Iterator[_Order], device: Device, target: Target, tie: Tie | None
    ) -> None:
        self._orders, self._device, self._target, self._tie = orders, device, target, tie
        self.cause = ""
        self._next()

    def _next(self) -> None:
        self._future: Future[Done] | None = None
        if order := next(self._orders, None):
            self._graph, steps, sizes, is_general = order
            graph = reading_panels(self._graph, self._tie) if self._tie else self._graph
            arguments = graph, steps, self._target, self._device.threads, sizes, is_general
            self._future = self._device.builders.submit(
                "compile_open", *arguments, seconds=PATIENT_BUILD_SECONDS
            )

    def result(self) -> Version | None:
        while self._future and (done := self._future.result()).failure:
            self.cause = str(done.failure)
            self._next()
        version = done.value if self._future else None
        if version and self._tie:
            return version._replace(
                compiled=wanting_panels(version.compiled, self._graph, self._tie)
            )
        return version


def built_families(
    search: OpenSearch, device: Device, target: Target
) -> dict[ComputeGraph, Family]:
    tables = search.tasks.tables
    families = _built(
        search, {x: None for x in search.tasks.points if x not in tables}, device, target
    )
    ties = {
        graph: tie_of(graph, position, families[product].versions[0].compiled, at)
        for graph, (position, product, at) in tables.items()
    }
    return families | _built(search, ties, device, target)


def _built(
    search: OpenSearch, ties: Mapping[ComputeGraph, Tie | None], device: Device, target: Target
) -> dict[ComputeGraph, Family]:
    points = {graph: search.tasks.points[graph] for graph in ties}
    builds = {
        graph: [_Build(_orders(search, point), device, target, ties[graph]) for point in own]
        for graph, own in points.items()
    }
    versions: dict[ComputeGraph, list[Version]] = {}
    last_resorts: dict[ComputeGraph, _Build] = {}
    for graph, own in points.items():
        made = ((point, build.result()) for point, build in zip(own, builds[graph], strict=True))
        tuned = [_tuned(point, version, len(own) > 1) for point, version in made if version]
        versions[graph] = sorted(tuned, key=lambda each: each.condition == 1)
        if all(each.condition != 1 for each in tuned):
            last_resorts[graph] = _Build(
                _general_orders(search, graph), device, target, ties[graph]
            )
    for graph, build in last_resorts.items():
        if not (version := build.result()):
            raise TensetError(
                f"no program for {_name(search, graph)} compiles ({build.cause}); "
                "fix the network's sizes with --input-shape"
            )
        versions[graph].append(version)
    return {
        graph: Family(_name(search, graph), tuple(own), extents_of(graph), _is_worth_sharing(graph))
        for graph, own in versions.items()
    }


def _orders(search: OpenSearch, point: Point) -> Iterator[_Order]:
    """A further point is not worth a second copy of a weight."""
    own, is_main = search.of(point), point is search.tasks.points[point.graph][0]
    for candidate in islice(search.ranked(own), _ATTEMPTS):
        variant, steps = candidate.program
        if variant in point.variants and (is_main or search.fits(own, candidate.program)):
            yield _Order(point.variants[variant], steps, point.sizes)


def _general_orders(search: OpenSearch, graph: ComputeGraph) -> Iterator[_Order]:
    variants = search.tasks.usable_variants(graph, graph)
    for point in search.tasks.points[graph][:1]:
        for candidate in islice(search.ranked(search.of(point)), _ATTEMPTS):
            variant, steps = candidate.program
            if variant in variants:
                yield _Order(variants[variant], steps, point.sizes, is_general=True)
    yield _Order(graph, ())


def _tuned(point: Point, version: Version, has_others: bool) -> Version:
    extents, values = extents_of(point.graph), dict(enumerate(point.sizes))
    tuned_at = tuple(value_of(extent, values) for extent in extents)
    condition = version.condition * point.condition
    if has_others and tuned_at[:1] == (1,):
        # It has no tile of rows, so two would take twice as long.
        condition *= at_most(extents[0], 1)
    return version._replace(condition=condition, tuned_at=tuned_at)


def _name(search: OpenSearch, graph: ComputeGraph) -> str:
    """A graph that has no point has no fixed size to be named by."""
    return next((point.task.name for point in search.tasks.points[graph]), graph.output.name)


def _is_worth_sharing(graph: ComputeGraph) -> int:
    work = (
        sum(x.size for x in graph.inputs if x.is_weight and contraction_of(graph.main_stage)) // 8
    )
    for stage in graph.stages:
        if stage.body:
            work += stage.iterations // (_TERMS_PER_ELEMENT if contraction_of(stage) else 1)
    return at_most(_SHARED_WORK, work) if is_open(work) else 1

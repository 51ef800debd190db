"""The tasks of a network that is not fixed. Search, features and logs know only fixed sizes, so
each of its graphs is tuned at a few *points*: sizes that it has for the sample inputs."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tenset.frontend.interpret import Interpreter
from tenset.frontend.network import Network, Node
from tenset.program.graph import ComputeGraph
from tenset.program.index import Index
from tenset.program.open_graph import at_sizes, with_sizes
from tenset.program.operators.contraction import contraction_of
from tenset.program.operators.recognise import describe
from tenset.program.operators.variants import variants_of
from tenset.program.operators.winograd import keeps_exact
from tenset.program.size import Symbol, equal, is_open, replacing, size_of, symbols_of, value_of
from tenset.program.task import DIRECT, Task
from tenset.search.sketch import is_gathered

_MOST_POINTS = 3
_FAR = 4  # times as many rows, columns or terms; a nearer size is served by the same program
_LARGE = 512  # past this many of either, more make no difference to the best program
_LEAST_SHARE = 0.005  # of a sample's work, for which a product gets a further point
_GUESS = 24  # for a size that no sample reaches

Sizes = tuple[int, ...]  # of a graph's parameters


@dataclass(frozen=True)
class Point:
    graph: ComputeGraph  # a node's own
    sizes: Sizes
    # Without the graph's tests for sizes that broadcast, and so right only under `condition`.
    variants: Mapping[str, ComputeGraph]
    condition: int
    task: Task  # at these sizes
    is_reached: bool  # by a sample. Else the sizes are guesses, at which it might not run


def extents_of(graph: ComputeGraph) -> Sizes:
    """The rows, columns and terms of its product, by which programs differ; none without one."""
    if not (product := contraction_of(graph.main_stage)):
        return ()
    stage = product.stage
    rows = math.prod(axis.extent for axis in product.row_axes)
    return rows, stage.shape[-1], math.prod(axis.extent for axis in stage.reduce_axes)


def _at(size: int, sizes: Sizes) -> int:
    return value_of(size, dict(enumerate(sizes)))


def _work(graph: ComputeGraph, sizes: Sizes) -> int:
    return _at(sum(stage.iterations for stage in graph.stages if stage.body), sizes)


def _distance(graph: ComputeGraph, a: Sizes, b: Sizes) -> float:
    pairs = ([min(max(_at(x, each), 1), _LARGE) for each in (a, b)] for x in extents_of(graph))
    return math.prod(max(pair) / min(pair) for pair in pairs)


class OpenTasks:
    def __init__(self, network: Network, samples: Sequence[Sequence[np.ndarray]]) -> None:
        self._network = network
        self._nodes: dict[ComputeGraph, list[Node]] = defaultdict(list)
        for node in network.nodes:
            self._nodes[node.graph].append(node)
        self._calls: dict[ComputeGraph, Counter[Sizes]] = defaultdict(Counter)
        self._shares: dict[tuple[ComputeGraph, Sizes], float] = defaultdict(float)
        self._values: dict[int, int] = {}  # by symbol, as the samples have left them
        self.main_calls: dict[ComputeGraph, Counter[Sizes]] = defaultdict(Counter)  # the first's
        for number, sample in enumerate(samples):
            self._follow(sample)
            if not number:
                self.main_calls |= {graph: each.copy() for graph, each in self._calls.items()}
        # By graph, the main point first. A graph has none where no fixed graph can stand for it.
        self.points = {graph: self._points_of(graph) for graph in self._nodes}
        tasks: dict[str, Task] = {}
        for point in (each for own in self.points.values() for each in own if each.is_reached):
            task = point.task
            if earlier := tasks.get(task.graph.digest):
                variants = {
                    name: x for name, x in earlier.variants.items() if name in task.variants
                }
                task = Task(task.name, variants, earlier.calls + task.calls)
            tasks[task.graph.digest] = task
        self.tasks = tuple(tasks.values())
        self.leaders, self.tables = self._leaders(), self._tables()

    def main_point(self, graph: ComputeGraph) -> Point:
        """Of a graph that has points: the nearest to its largest call for the first sample."""
        points = self.points[graph]
        sizes = max(self.main_calls[graph], key=lambda x: _work(graph, x), default=points[0].sizes)
        return min(points, key=lambda point: _distance(graph, point.sizes, sizes))

    def _follow(self, sample: Sequence[np.ndarray]) -> None:
        run = Interpreter(self._network, sample, only_sizes=True)
        calls = Counter((visit.node.graph, visit.sizes) for visit in run)
        work = {key: count * _work(*key) for key, count in calls.items()}
        total = sum(work.values()) or 1
        for (graph, sizes), count in calls.items():
            self._calls[graph][sizes] += count
            self._shares[graph, sizes] += work[graph, sizes] / total
        self._values |= run.values

    def _points_of(self, graph: ComputeGraph) -> list[Point]:
        calls = self._calls[graph]
        by_work = sorted(calls, key=lambda sizes: -_work(graph, sizes))
        chosen: list[Sizes] = []
        for sizes in by_work:
            near = (x for x in calls if _distance(graph, x, sizes) < _FAR)
            if (
                len(chosen) < _MOST_POINTS
                and all(_distance(graph, sizes, other) >= _FAR for other in chosen)
                and (not chosen or sum(self._shares[graph, x] for x in near) >= _LEAST_SHARE)
                and is_regular(graph, sizes)
            ):
                chosen.append(sizes)
        if not chosen:
            guesses = (each for each in self._guesses(graph, by_work) if is_regular(graph, each))
            return [self._point(graph, sizes, 0) for sizes in [*guesses][:1]]
        served: Counter[Sizes] = Counter()
        for sizes, count in calls.items():
            served[min(chosen, key=lambda each: _distance(graph, each, sizes))] += count
        return [self._point(graph, sizes, served[sizes]) for sizes in chosen]

    def _guesses(self, graph: ComputeGraph, reached: Sequence[Sizes]) -> Iterable[Sizes]:
        atoms = self._nodes[graph][0].sizes
        symbols = symbols_of(*atoms)
        for least in (1, _GUESS, _GUESS**2):
            values = {
                x.number: min(max(self._values.get(x.number, _GUESS), least, x.low), x.high)
                for x in symbols
            }
            yield tuple(value_of(atom, values) for atom in atoms)

    def _point(self, graph: ComputeGraph, sizes: Sizes, calls: int) -> Point:
        flags = _costly_flags(graph)
        condition = math.prod(equal(size_of(flag), sizes[flag.number]) for flag in flags)
        settled = replacing(
            lambda atom: sizes[atom.number] if isinstance(atom, Symbol) and atom in flags else None
        )
        variants = self.usable_variants(graph, with_sizes(graph, settled) if flags else graph)
        own = at_sizes(graph, sizes)
        fixed = {
            name: own if name == DIRECT else replace(at_sizes(x, sizes), task_flops=own.flops)
            for name, x in variants.items()
            if is_regular(x, sizes)
        }
        task = Task(describe(own), fixed | {DIRECT: own}, calls)
        return Point(graph, sizes, variants, condition, task, calls > 0)

    def usable_variants(self, graph: ComputeGraph, form: ComputeGraph) -> dict[str, ComputeGraph]:
        """Those of a form of the graph that are exact wherever the file is, given its weights."""
        constants = self._network.constants
        weights = [[*map(constants.get, node.buffers[:-1])] for node in self._nodes[graph]]
        variants = variants_of(form).items()
        return {name: x for name, x in variants if all(keeps_exact(x, each) for each in weights)}

    def _leaders(self) -> dict[ComputeGraph, Point]:
        """For each graph whose product has a weight, the point that chooses that weight's layout:
        the one with the most work among all that read it."""
        groups: dict[Hashable, list[ComputeGraph]] = {}  # by weight
        for graph, nodes in self._nodes.items():
            keys = {key for node in nodes for key in self._summed_weights(node)}
            if keys and self.points[graph]:
                members = [
                    *dict.fromkeys(
                        [*(x for key in sorted(keys) for x in groups.get(key, ())), graph]
                    )
                ]
                joined = [key for key, group in groups.items() if group[0] in members]
                groups |= dict.fromkeys([*joined, *keys], members)
        leaders: dict[ComputeGraph, Point] = {}
        for members in groups.values():
            mains = (self.points[graph][0] for graph in members)
            leader = max(mains, key=lambda x: (x.is_reached, _work(x.graph, x.sizes)))
            leaders |= dict.fromkeys(members, leader)
        return leaders

    def _tables(self) -> dict[ComputeGraph, tuple[int, ComputeGraph, int]]:
        """For each gather from a product's weight: its position, the product, and that there."""
        summed, gathered = {}, []
        for node in self._network.nodes:
            graph, product = node.graph, contraction_of(node.graph.main_stage)
            for at, (buffer, stage) in enumerate(zip(node.buffers, graph.inputs, strict=False)):
                if stage.is_weight and product and stage.name in product.stage.producers:
                    summed[buffer] = graph, at
                elif stage.is_weight and not product and is_gathered(graph, stage):
                    gathered.append((buffer, graph, at))
        return {graph: (at, *summed[x]) for x, graph, at in gathered if x in summed}

    def _summed_weights(self, node: Node) -> Iterable[str]:
        """By their contents, as the sides of a branch may each have their own copy."""
        product = contraction_of(node.graph.main_stage)
        for buffer, stage in zip(node.buffers, node.graph.inputs, strict=False):
            if product and stage.is_weight and stage.name in product.stage.producers:
                values = self._network.constants[buffer].reshape(-1)
                sample = values[:: len(values) // 256 + 1].tobytes()
                yield f"{stage.shape} {hashlib.sha256(sample).hexdigest()}"


def _costly_flags(graph: ComputeGraph) -> list[Symbol]:
    """Parameters that say whether a size broadcasts, where they keep loads from being vectors."""
    steps = []
    for stage in graph.stages:
        lanes = {*stage.axes[-1:], *stage.reduce_axes[-1:]}
        for index in (x for load in stage.loads for x in load.indices if isinstance(x, Index)):
            steps += [step for atom, step in index.terms if lanes & Index.of(atom).variables]
    flags = (each for each in symbols_of(*steps) if (each.low, each.high) == (0, 1))
    return sorted(flags, key=lambda each: each.number)


def is_regular(graph: ComputeGraph, sizes: Sizes) -> bool:
    """Whether at those sizes nothing is empty, and each stage still reads what it did."""
    if any(_at(axis.extent, sizes) < 1 for x in graph.stages for axis in x.axes + x.reduce_axes):
        return False
    pairs = zip(graph.stages, at_sizes(graph, sizes).stages, strict=True)
    return all(set(stage.producers) == set(fixed.producers) for stage, fixed in pairs)


def has_open_loops(graph: ComputeGraph) -> bool:
    return any(is_open(stage.iterations) for stage in graph.stages if stage.body)

"""A station on each node of a Ray cluster. It takes all of the node's CPUs, so it times alone."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tenset.backend.targets import missing_features, resolve_target
from tenset.errors import TensetError
from tenset.measure.fleet import Fleet, MachineLost
from tenset.measure.measurer import Measurer
from tenset.measure.station import Programs, Station, Timed
from tenset.program.graph import ComputeGraph
from tenset.program.target import Target
from tenset.runtime.cores import default_threads
from tenset.system.cluster import working_nodes

_Kind = tuple[Target, int] | None  # with the threads; None if it cannot run the target


class _Actor:
    def kind(self, target_text: str | None, threads: int | None) -> _Kind:
        target = resolve_target(target_text)
        return None if missing_features(target) else (target, threads or default_threads())

    def start(self, *arguments: Any) -> None:
        self._station = Station(Measurer(*arguments))

    def measure(self, graph: ComputeGraph, programs: Programs) -> Timed:
        return self._station.measure(graph, programs)


class _Node:
    def __init__(self, ray: Any, name: str, cpus: int) -> None:
        self._ray, self.name, self.is_closed = ray, name, False
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(name, soft=False)
        self.actor = ray.remote(_Actor).options(num_cpus=cpus, scheduling_strategy=here).remote()

    def result(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except (
            errors.RayActorError,
            errors.ActorUnschedulableError,
            errors.OutOfMemoryError,
        ) as error:
            raise MachineLost(type(error).__name__) from None

    def close(self) -> None:
        if not self.is_closed and self._ray.is_initialized():
            self.is_closed = True
            self._ray.kill(self.actor)


class RayNodes(Fleet[_Node]):
    """Those of the commonest kind, since one folder of records is of one machine."""

    def __init__(
        self,
        ray: Any,
        target: str | None,
        threads: int | None,
        timeouts: tuple[float, float],
        note: Callable[[str], None],
    ) -> None:
        self._ray, self._wanted, self._timeouts = ray, (target, threads), timeouts
        self._nodes = {name: _Node(ray, name, cpus) for name, cpus in working_nodes(ray).items()}
        note(f"Ray nodes with CPUs: {len(self._nodes)}; waiting until all their CPUs are free")
        asked = {node: node.actor.kind.remote(*self._wanted) for node in self._nodes.values()}
        kinds: dict[_Node, _Kind] = {}
        for node, reference in asked.items():
            with suppress(MachineLost):
                kinds[node] = node.result(reference)
        counts = Counter(kind for kind in kinds.values() if kind)
        if not counts:
            raise TensetError(
                "--ray: no node can measure; start one that has CPUs and tenset, "
                "and that can run --target"
            )
        (self.target, self.threads), count = counts.most_common(1)[0]
        if count < len(asked):
            note(
                f'Nodes left out, as they are not "{self.target}" '
                f"with {self.threads} threads: {len(asked) - count}"
            )
        ready = [node for node, kind in kinds.items() if kind == (self.target, self.threads)]
        self._left_out = {node.name for node in kinds if node not in ready}
        for node in asked:
            if node in ready:
                node.actor.start.remote(self.target, self.threads, *timeouts)
            else:
                node.close()
        super().__init__("--ray", count, note, *ready)

    def measure(self, graph: ComputeGraph, programs: Programs) -> Timed:
        return self.use(lambda node: node.result(node.actor.measure.remote(graph, programs)))

    def _connect(self) -> _Node | None:
        """A node that has joined since, or one whose actor died."""
        with self._lock:
            nodes = {} if self._closed.is_set() else working_nodes(self._ray)
            free = (
                name for name in nodes if name not in self._nodes or self._nodes[name].is_closed
            )
            if (name := next((name for name in free if name not in self._left_out), None)) is None:
                return None
            node = self._nodes[name] = _Node(self._ray, name, nodes[name])
        with suppress(MachineLost, self._ray.exceptions.RayError):
            if self._owned(node).result(node.actor.kind.remote(*self._wanted)) == (
                self.target,
                self.threads,
            ):
                node.actor.start.remote(self.target, self.threads, *self._timeouts)
                return node
            self._left_out.add(name)
        node.close()
        return None

"""The nodes of a Ray cluster. Each is a Cpu that takes all of its CPUs, so it times alone."""

from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from tenset.backend.targets import missing_features, resolve_target
from tenset.errors import TensetError
from tenset.measure.device import Device, DeviceOptions, Note, silent
from tenset.measure.devices.cpu import Cpu
from tenset.measure.fleet import Fleet, MachineLost
from tenset.program.target import Target
from tenset.system.cluster import ray_cluster, working_nodes
from tenset.system.imports import claim_process, import_quickly

# With the threads, and whether they are simulated; None if it cannot run the target.
_Kind = tuple[Target, int, bool] | None


class RayNodes(Device):
    builds_here = False
    timers: "_Nodes"

    def __init__(self, options: DeviceOptions, note: Note = silent) -> None:
        super().__init__(options, note)
        with ExitStack() as joined:
            ray = joined.enter_context(ray_cluster(str(options.ray)))
            self.timers = joined.enter_context(_Nodes(ray, options, note))
            self._joined, self.threads = joined.pop_all(), self.timers.threads
        self.is_simulated = self.timers.is_simulated

    @property
    def target(self) -> Target:
        return self.timers.target

    def __exit__(self, *failure: Any) -> None:
        self._joined.__exit__(*failure)  # which makes one line of Ray's errors

    def build(self, *arguments: Any, **named: Any) -> Any:
        return self.timers.use(lambda node: node.call("build", *arguments, **named))

    def run(self, *arguments: Any, **named: Any) -> Any:
        return self.timers.use(lambda node: node.call("run", *arguments, **named))


class _Actor:
    def kind(self, options: DeviceOptions) -> _Kind:
        claim_process()
        import_quickly("tvm")
        target = resolve_target(options.target_text)
        self._cpu = Cpu(replace(options, target=target))
        if missing_features(target):
            return None
        return target, self._cpu.threads, self._cpu.is_simulated

    def call(self, method: str, *arguments: Any, **named: Any) -> Any:
        return getattr(self._cpu, method)(*arguments, **named)


class _Node:
    def __init__(self, ray: Any, name: str, cpus: int) -> None:
        self._ray, self.name, self.is_closed = ray, name, False
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(name, soft=False)
        self.actor = ray.remote(_Actor).options(num_cpus=cpus, scheduling_strategy=here).remote()

    def call(self, *arguments: Any, **named: Any) -> Any:
        return self.result(self.actor.call.remote(*arguments, **named))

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


class _Nodes(Fleet[_Node]):
    """Those of the commonest kind, since one folder of records is of one machine."""

    def __init__(self, ray: Any, options: DeviceOptions, note: Note) -> None:
        self._ray, self._options = ray, options
        self._nodes = {name: _Node(ray, name, cpus) for name, cpus in working_nodes(ray).items()}
        note(f"Ray nodes with CPUs: {len(self._nodes)}; waiting until all their CPUs are free")
        asked = {node: node.actor.kind.remote(options) for node in self._nodes.values()}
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
        self._kind, count = counts.most_common(1)[0]
        self.target, self.threads, self.is_simulated = self._kind
        if count < len(asked):
            note(
                f'Nodes left out, as they are not "{self.target}" '
                f"with {self.threads} threads: {len(asked) - count}"
            )
        ready = [node for node, kind in kinds.items() if kind == self._kind]
        self._left_out = {node.name for node in kinds if node not in ready}
        for node in asked:
            if node not in ready:
                node.close()
        super().__init__("--ray", count, note, *ready)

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
            kind = self._owned(node).result(node.actor.kind.remote(self._options))
            if kind == self._kind:
                return node
            self._left_out.add(name)
        node.close()
        return None

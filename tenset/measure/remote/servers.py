"""The servers that a tracker has under one key, each behind a worker of ours."""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.targets import architecture_of, required_features, resolve_target, target_for
from tenset.errors import TensetError
from tenset.measure.example import Inputs
from tenset.measure.fleet import Fleet, MachineLost
from tenset.measure.remote import session
from tenset.measure.remote.agent import build_programs
from tenset.measure.remote.network import NetworkRun
from tenset.measure.timers import SETUP_SECONDS
from tenset.program.graph import ComputeGraph
from tenset.program.target import Target
from tenset.system.worker import CallFailed, Worker

_MOST_SERVERS = 32  # each takes a process here
_ANSWER_SECONDS = 5
_GRACE_SECONDS = 60  # beyond a kernel's own limit; a server that stays silent so long is gone
_FOREVER = 1e6


class Server:
    """It has the methods of `timers.LocalTimer`."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def _perform(self, seconds: float, *request: Any) -> Any:
        try:
            value, failure = self.worker.call(seconds + _GRACE_SECONDS, session.perform, *request)
        except CallFailed as error:
            raise MachineLost(str(error)) from None
        if failure:
            raise failure
        return value

    def begin_batch(
        self, graph: ComputeGraph, threads: int, scratch_bytes: int, inputs: Inputs
    ) -> bool:
        return self._perform(SETUP_SECONDS, "begin_batch", graph, threads, scratch_bytes, inputs)

    def check(self, timeout: float, graph: ComputeGraph, compiled: CompiledKernel) -> float:
        return self._perform(timeout, "check", graph, compiled, timeout)

    def time_runs(
        self, timeout: float, symbol: str, seconds: float, weight_bytes: int
    ) -> list[float]:
        return self._perform(timeout, "time_runs", symbol, seconds, weight_bytes, timeout)

    def run_network(
        self, library: Path, inputs: list[np.ndarray], threads: int, seconds: tuple[float, float]
    ) -> NetworkRun:
        try:
            return self._perform(SETUP_SECONDS, "run_network", library, inputs, threads, seconds)
        except CallFailed as failure:
            raise TensetError(f"{library}: fails on the RPC server ({failure})") from None

    def close(self) -> None:
        self.worker.close()


class Servers(Fleet[Server]):
    """`architecture`, `target` and `cores` are the first server's. The others must match."""

    def __init__(
        self,
        host: str,
        port: int,
        key: str,
        target: str | None,
        note: Callable[[str], None],
        worker: Worker,
    ) -> None:
        """`worker` takes the first server."""
        self._name, self._where = f"--rpc-key {key}", (host, port, key)
        named = None if target in (None, "native") else resolve_target(target, model="")
        count = self._count(f"{host}:{port}", key, worker)
        note(f"RPC servers with the key {key}: {count}; taking each once it is free")
        self._identity = self._call(worker, _FOREVER, session.connect, *self._where)
        self.target = self._settle(named, worker)
        super().__init__(self._name, min(count, _MOST_SERVERS), note, Server(worker))

    def _count(self, address: str, key: str, worker: Worker) -> int:
        try:
            keys = worker.call(_ANSWER_SECONDS, session.servers_by_key, *self._where[:2])
        except CallFailed:
            raise TensetError(
                f"--rpc-tracker {address}: what listens there is not TVM's tracker; "
                "name the port that it prints when it starts"
            ) from None
        if key not in keys:
            raise TensetError(
                f"{self._name}: the tracker has no such server (its keys: "
                f"{', '.join(sorted(set(keys))) or 'none'}); start one with 'python -m "
                f"tvm.exec.rpc_server --host 127.0.0.1 --tracker {address} --key {key}'"
            )
        return keys.count(key)

    def _call(self, worker: Worker, seconds: float, *call: Any) -> Any:
        try:
            return worker.call(seconds, *call)
        except CallFailed as failure:
            raise TensetError(
                f"{self._name}: the server cannot be used ({failure}); check that its port is "
                "open to this machine, that --target has its -mtriple, and that its C library is "
                "no older than this one's"
            ) from None

    def _settle(self, named: Target | None, worker: Worker) -> Target:
        triple, cpu = self._identity
        self.architecture = triple.partition("-")[0] or (
            architecture_of(named) if named else platform.machine()
        )
        if named and architecture_of(named) != self.architecture:
            raise TensetError(
                f"{self._name}: the server is {self.architecture}, and --target is for "
                f"{architecture_of(named)}; leave --target out"
            )
        self._programs = build_programs(self.architecture, "measuring over RPC")
        self._hardware = self._install(worker, cpu)
        self.cores = self._hardware.cores
        target = named or target_for(f"{self.architecture}-linux-gnu", cpu, self._hardware.features)
        if missing := sorted(set(required_features(target)) - self._hardware.features):
            raise TensetError(
                f"{self._name}: the server's CPU lacks {', '.join(missing)}; leave --target out"
            )
        return target.with_options(model=target.option("model") or self._hardware.model)

    def _install(self, worker: Worker, cpu: str) -> session.Hardware:
        arguments = self._programs, self.architecture, cpu or self._where[2]
        return self._call(worker, _GRACE_SECONDS, session.install, *arguments)

    def _connect(self) -> Server | None:
        worker = self._owned(Server(Worker(session.__name__))).worker
        try:
            identity = self._call(worker, _FOREVER, session.connect, *self._where)
            hardware = self._install(worker, identity.cpu) if identity == self._identity else None
        except TensetError:
            worker.close()
            return None
        if hardware != self._hardware:
            # It stays held, or the tracker would hand it out again at once.
            self._note(
                f"{self._name}: a server is left out, as its CPU differs from the first one's"
            )
            return None
        return Server(worker)

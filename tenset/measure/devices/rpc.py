"""The servers that TVM's tracker has under one key, each behind a worker of ours."""

import platform
from typing import Any

from tenset.backend.cuda import nvcc
from tenset.backend.targets import (
    architecture_of,
    required_features,
    resolve_target,
    target_for,
    with_dot_products,
)
from tenset.errors import TensetError
from tenset.measure.device import SETUP_SECONDS, Device, DeviceOptions, Note, silent
from tenset.measure.fleet import Fleet, MachineLost
from tenset.measure.gpu_requests import GpuFacts, facts_in
from tenset.measure.gpu_trial import description_for, trial_library
from tenset.measure.network import ON_GPU, Arrays, NetworkJob, NetworkRun, Runner
from tenset.measure.remote.agent import Hardware, build_programs
from tenset.measure.timing import NoiseWatch
from tenset.program.target import Target, parse_target
from tenset.runtime.elf import read_elf
from tenset.runtime.library import manifest_of
from tenset.system.cluster import reachable
from tenset.system.imports import import_quickly
from tenset.system.worker import CallFailed, Worker

_SESSION = "tenset.measure.remote.session"
_MOST_SERVERS = 32  # each takes a process here
_ANSWER_SECONDS = 5
_GRACE_SECONDS = 60  # beyond a kernel's own limit; a server that stays silent so long is gone
_FOREVER = 1e6


class RpcServers(Device):
    needs_library = True
    timers: "_Servers"

    def __init__(self, options: DeviceOptions, note: Note = silent) -> None:
        text = options.target_text
        is_gpu = options.takes_gpu and parse_target(text or "native").is_gpu
        self.compiler = nvcc.__name__ if is_gpu else self.compiler
        super().__init__(options, note)
        if not (options.rpc_tracker and options.rpc_key):
            raise TensetError("--rpc-tracker and --rpc-key go together; give both")
        starter = "python -m tvm.exec.rpc_tracker --host 127.0.0.1 --port {port}"
        where = reachable(options.rpc_tracker, "--rpc-tracker", starter)
        worker = Worker(_SESSION)
        try:
            worker.start()  # it imports TVM while we do
            import_quickly("tvm")
            named = None if text in (None, "native") else resolve_target(text, "", is_gpu)
            self.timers = _Servers(*where, options.rpc_key, named, note, worker)
        except BaseException:
            worker.close()
            raise
        self.threads = options.threads or self.timers.cores
        self.is_simulated = self.threads > self.timers.most_threads and not is_gpu

    @property
    def target(self) -> Target:
        target = self.timers.target
        has_dots = self._options.is_quantized and not target.is_gpu
        return self.timers.with_dot_products() if has_dots else target

    def run_network(self, job: NetworkJob) -> NetworkRun:
        assert job.library
        with job.library.open("rb") as file:
            if (architecture := read_elf(file).architecture) != self.timers.architecture:
                raise TensetError(
                    f"{job.library}: is built for {architecture}, and the server is "
                    f"{self.timers.architecture}; name another --rpc-key, or export it for that one"
                )
        library, name = job.library, "the library on the RPC server"

        def run(inputs: Arrays, seconds: tuple[float, float] | None = None) -> Any:
            request = "run_network", library.absolute(), inputs, self.threads, seconds
            try:
                return self.timers.use(lambda server: server.call(SETUP_SECONDS, *request))
            except CallFailed as failure:
                raise TensetError(f"{library}: fails on the RPC server ({failure})") from None

        job.before(Runner(lambda inputs: run(inputs).outputs, name))
        outputs, samples, profiles = run(job.inputs, job.seconds)
        running = f", {self.timers.most_threads} at a time" * self.is_simulated
        place = f"{self.threads} threads of the RPC server, {self.target.option('model')}{running}"
        return NetworkRun(
            job.judge(outputs, name, None),
            f"the RPC server, on {ON_GPU}" if manifest_of(library).is_for_gpu else place,
            samples,
            noise=NoiseWatch().complaint([samples], is_here=False),
            profiles=profiles,
        )


class _Server:
    """A Timer."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def call(self, seconds: float, *call: Any) -> Any:
        try:
            value, failure = self.worker.call(seconds + _GRACE_SECONDS, "perform", seconds, *call)
        except CallFailed as error:
            raise MachineLost(str(error)) from None
        if failure:
            raise failure
        return value

    def close(self) -> None:
        self.worker.close()


class _Servers(Fleet[_Server]):
    """`architecture`, `target`, `cores` and `most_threads` are the first server's. The others must
    match."""

    def __init__(
        self, address: str, port: int, key: str, named: Target | None, note: Note, worker: Worker
    ) -> None:
        """`worker` takes the first server."""
        self._name, self._where = f"--rpc-key {key}", (address, port, key)
        self._gpu = named if named and named.is_gpu else None
        count = self._count(f"{address}:{port}", key, worker)
        note(f"RPC servers with the key {key}: {count}; taking each once it is free")
        self._identity = self._call(worker, _FOREVER, "connect", *self._where)
        self.target = self._settle(named, worker)
        super().__init__(self._name, min(count, _MOST_SERVERS), note, _Server(worker))

    def with_dot_products(self) -> Target:
        """Unless the server lacks those of the CPU that --target names."""
        target = with_dot_products(self.target)
        return target if set(required_features(target)) <= self._hardware.features else self.target

    def _count(self, address: str, key: str, worker: Worker) -> int:
        try:
            keys = worker.call(_ANSWER_SECONDS, "servers_by_key", *self._where[:2])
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
        if (
            self._gpu
            and not self._gpu.option("mtriple")
            and self.architecture != platform.machine()
        ):
            named = self._gpu = self._gpu.with_options(mtriple=f"{self.architecture}-linux-gnu")
        if named and architecture_of(named) != self.architecture:
            raise TensetError(
                f"{self._name}: the server is {self.architecture}, and --target is for "
                f"{architecture_of(named)}; leave --target out"
            )
        self._programs = build_programs(self.architecture, "measuring over RPC")
        self._hardware = self._install(worker, cpu)
        self.cores, self.most_threads = self._hardware.cores, self._hardware.most_threads
        if self._gpu:
            self._facts = self._install_gpu(worker, self._gpu)
            nvcc.find_nvcc(target := self._facts.settled(self._gpu))
            return target
        target = named or target_for(f"{self.architecture}-linux-gnu", cpu, self._hardware.features)
        if missing := sorted(set(required_features(target)) - self._hardware.features):
            raise TensetError(
                f"{self._name}: the server's CPU lacks {', '.join(missing)}; leave --target out"
            )
        return target.with_options(model=target.option("model") or self._hardware.model)

    def _install(self, worker: Worker, cpu: str) -> Hardware:
        arguments = self._programs, self.architecture, cpu or self._where[2]
        return self._call(worker, _GRACE_SECONDS, "install", *arguments)

    def _install_gpu(self, worker: Worker, target: Target) -> GpuFacts:
        arguments = trial_library(self.architecture), self.architecture, description_for(target)
        answer = self._call(worker, _GRACE_SECONDS, "install_gpu", *arguments)
        try:
            return facts_in(answer)
        except TensetError as error:
            raise TensetError(f"{self._name}: on the server, {error}") from None

    def _connect(self) -> _Server | None:
        worker = self._owned(_Server(Worker(_SESSION))).worker
        try:
            identity = self._call(worker, _FOREVER, "connect", *self._where)
            hardware = self._install(worker, identity.cpu) if identity == self._identity else None
            if hardware and self._gpu and self._install_gpu(worker, self._gpu) != self._facts:
                hardware = None
        except TensetError:
            worker.close()
            return None
        if hardware != self._hardware:
            # It stays held, or the tracker would hand it out again at once.
            self._note(
                f"{self._name}: a server is left out, as its CPU{' or GPU' * bool(self._gpu)} "
                "differs from the first one's"
            )
            return None
        return _Server(worker)

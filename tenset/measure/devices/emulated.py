"""A CPU that is not at hand. Its programs are built for this one to be checked, and a library for
another architecture runs under QEMU, for its numbers and never for its speed."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from tenset.backend.linker import system_root
from tenset.backend.targets import architecture_of, host_target, missing_features, with_dot_products
from tenset.errors import TensetError
from tenset.measure.devices.cpu import Cpu
from tenset.measure.network import NetworkJob, NetworkRun
from tenset.measure.remote.agent import HEADER, Agent, build_agent
from tenset.measure.remote.network import run_network
from tenset.program.target import Target
from tenset.runtime.cores import runnable_threads
from tenset.system.files import temporary_folder
from tenset.system.worker import CallFailed


class Emulated(Cpu):
    @property
    def kernel_target(self) -> Target:
        return with_dot_products(host_target())

    def require_timing(self, advice: str) -> None:
        raise TensetError(
            f"this CPU lacks {', '.join(missing_features(self.target))}, so it cannot time "
            f"programs for that --target; name such a machine with --rpc-tracker, or {advice}"
        )

    def run_network(self, job: NetworkJob) -> NetworkRun:
        comparison = self._judged(job, self._loaded(replace(job, library=None)))
        architecture = architecture_of(self.target)
        is_other = architecture != architecture_of(self.kernel_target)
        if not (job.library and is_other and shutil.which(f"qemu-{architecture}")):
            return NetworkRun(comparison, "the same schedules, built for this host")
        self._note(f"Running the library once under qemu-{architecture}, which is slow")
        outputs = emulated_outputs(job.library, architecture, job.inputs, self.threads)
        comparison = job.judge(outputs, "the emulated library", None)
        return NetworkRun(comparison, "the library, under QEMU")


def emulated_outputs(
    library: Path, architecture: str, inputs: Sequence[np.ndarray], threads: int
) -> list[np.ndarray]:
    purpose, threads = f"{library}: checking it", runnable_threads(threads)
    with temporary_folder(purpose) as folder:
        program = Path(folder, "agent")
        program.write_bytes(build_agent(architecture, purpose))
        program.chmod(0o700)
        root = os.environ.get("QEMU_LD_PREFIX") or system_root(architecture, purpose)
        command = [f"qemu-{architecture}", "-L", root, program]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=folder)

        def exchange(request: bytes, _: float) -> bytes:
            assert process.stdin and process.stdout and process.stderr
            with suppress(BrokenPipeError):
                process.stdin.write(request)
                process.stdin.flush()
            if len(header := process.stdout.read(HEADER.size)) < HEADER.size:
                raise CallFailed(os.fsdecode(process.stderr.read()).strip() or "it crashed")
            return header + process.stdout.read(HEADER.unpack(header)[2])

        try:
            return run_network(Agent(exchange), library, inputs, threads, None).outputs
        except CallFailed as failure:
            raise TensetError(
                f"{library}: fails under {command[0]} ({failure}); "
                "if the C library was not found, name its root in QEMU_LD_PREFIX"
            ) from None
        finally:
            process.kill()
            process.communicate()

"""Run a library for another architecture under QEMU, for its numbers and never for its speed."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tenset.backend.linker import system_root
from tenset.errors import TensetError
from tenset.measure.remote.agent import HEADER, Agent, build_agent
from tenset.measure.remote.network import run_network
from tenset.runtime.cores import runnable_threads
from tenset.system.files import temporary_folder
from tenset.system.worker import CallFailed


def emulator_for(architecture: str) -> str | None:
    return shutil.which(f"qemu-{architecture}")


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

"""TVM's tracker and servers on this machine alone, for benchmarks and tests."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

HOST, KEY = "127.0.0.1", "loopback"
STOCK_SERVER = ("-m", "tvm.exec.rpc_server")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def start(*command: object, env: dict[str, str] | None = None) -> subprocess.Popen:
    """In a group of its own, so that `stop` reaches its children."""
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        [*map(str, command)], stdout=quiet, stderr=quiet, start_new_session=True, env=env
    )


def stop(process: subprocess.Popen) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for_port(port: int) -> None:
    for _ in range(1200):
        with suppress(OSError), socket.create_connection((HOST, port)):
            return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")


class Tracker:
    def __init__(self) -> None:
        self.port, self.servers = free_port(), list[subprocess.Popen]()
        self.flags = ["--rpc-tracker", f"{HOST}:{self.port}", "--rpc-key", KEY]
        self._process = start(
            sys.executable,
            "-m",
            "tvm.exec.rpc_tracker",
            "--host",
            HOST,
            "--port",
            self.port,
            "--port-end",
            self.port + 1,
        )
        wait_for_port(self.port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in (*self.servers, self._process):
            stop(process)

    def serve(self, count: int, program: Sequence[object] = STOCK_SERVER) -> None:
        """Starts servers until `count` are up."""
        from tvm import rpc

        self.servers = [each for each in self.servers if each.poll() is None]
        while len(self.servers) < count:
            ports = "--port", (port := free_port()), "--port-end", port + 1
            tracker = "--tracker", f"{HOST}:{self.port}", "--key", KEY
            self.servers.append(start(sys.executable, *program, "--host", HOST, *ports, *tracker))
        for _ in range(1200):
            if len(rpc.connect_tracker(HOST, self.port).summary()["server_info"]) == count:
                return
            time.sleep(0.1)
        raise TimeoutError("the servers did not start")

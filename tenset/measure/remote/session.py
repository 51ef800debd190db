"""A worker's side of one RPC session. TVM's client cannot be interrupted, but a worker can."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tvm import rpc

from tenset.backend.targets import model_name
from tenset.measure.gpu_requests import Request
from tenset.measure.remote.agent import Agent, Hardware, Identity, Programs
from tenset.measure.remote.agent_timer import AgentTimer
from tenset.measure.remote.gpu_timer import GpuAgentTimer
from tenset.measure.remote.network import AgentRun, run_network
from tenset.runtime.cores import usable_cores, usable_cpus
from tenset.runtime.instructions import INSTRUCTION_SETS
from tenset.system.worker import CallFailed

_session: Any
_timer: AgentTimer


def servers_by_key(host: str, port: int) -> list[str]:
    summary = rpc.connect_tracker(host, port).summary()
    return [each["key"].removeprefix("server:") for each in summary["server_info"]]


def connect(host: str, port: int, key: str) -> Identity:
    """Waits until a server is free."""
    global _session
    _session = rpc.connect_tracker(host, port).request(key)
    try:
        return Identity(
            *(
                str(_session.get_function(f"target.llvm_get_system_{each}")())
                for each in Identity._fields
            )
        )
    except AttributeError:
        return Identity("", "")


def install(programs: Programs, architecture: str, fallback_name: str) -> Hardware:
    global _timer
    _session.upload(bytearray(programs.agent), "agent")
    _session.upload(bytearray(programs.relay), "relay.so")
    relay = _session.load_module("relay.so")["exchange"]
    # The C++ server keeps uploads outside its working folder.
    where = f"{_session.get_function('tvm.rpc.server.workpath')('agent')}\0".encode()
    agent = Agent(lambda request, seconds: relay(where + request, int(min(seconds, 1e6) * 1e3)))
    _timer = AgentTimer(agent, architecture)

    def read(path: Path) -> str:
        return agent.read(str(path))

    allowed = re.search(r"Cpus_allowed:\s*(\S+)", agent.read("/proc/self/status"))
    mask = int(allowed[1].replace(",", ""), 16) if allowed else 1
    cpus = {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}
    agent.most_threads = usable_cpus(cpus, read=read)
    return Hardware(
        model_name(agent.read("/proc/cpuinfo"), fallback_name),
        usable_cores(cpus, read=read),
        frozenset(name for name, flag in INSTRUCTION_SETS[architecture].items() if agent.has(flag)),
        agent.most_threads,
    )


def install_gpu(library: bytes, architecture: str, request: Request) -> np.ndarray:
    """Trials are a GPU's from now on. It returns the answer to the request."""
    global _timer
    _timer = GpuAgentTimer(_timer.agent, architecture, library)
    return _timer.ask(request)


def perform(timeout: float, name: str, *arguments: Any) -> tuple[Any, CallFailed | None]:
    """A kernel's failure is returned. Whatever is raised is the server's or the network's."""
    function: Callable[..., Any] = _network if name == "run_network" else getattr(_timer, name)
    _timer.timeout = timeout
    try:
        return function(*arguments), None
    except CallFailed as failure:
        _timer.forget()
        return None, failure


def _network(*arguments: Any) -> AgentRun:
    _timer.forget()
    return run_network(_timer.agent, *arguments)

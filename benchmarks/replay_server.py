"""An RPC server that replays recorded times, so that many fit on one machine.

Programs are still built, sent and checked. But each timing sleeps for its share of the seconds that
a recorded measurement took. The first argument is a JSON list of those; the rest are rpc_server's.
"""

import json
import shlex
import struct
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

_HEADER, _TIME_KERNEL, _ROUNDS = struct.Struct("<3q"), 3, 4


def stand_in_for_agent(recorded: list[float]) -> None:
    agent = subprocess.Popen(["./real"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    requests, replies, costs = sys.stdin.buffer, sys.stdout.buffer, cycle(recorded)
    while header := requests.read(_HEADER.size):
        kind, count, size = _HEADER.unpack(header)
        body = requests.read(8 * count + size)
        words = struct.unpack_from(f"<{count}q", body)
        if kind == _TIME_KERNEL and words[2] > 1:
            is_gauge = min(words) >= 0  # it alone has no weights
            time.sleep(words[3] * 1e-6 if is_gauge else next(costs) / _ROUNDS)
            replies.write(_HEADER.pack(0, 0, 8) + struct.pack("<d", 1e-3))
        else:
            agent.stdin.write(header + body)
            agent.stdin.flush()
            reply = agent.stdout.read(_HEADER.size)
            replies.write(reply + agent.stdout.read(_HEADER.unpack(reply)[2]))
        replies.flush()


def serve(recorded: str, flags: dict[str, str]) -> None:
    from tvm.rpc import server

    load = server._load_module

    def load_relay(path: str) -> object:
        Path("agent").rename("real").chmod(0o700)
        command = shlex.join([sys.executable, "-S", __file__, recorded])
        Path("agent").write_text(f"#!/bin/sh\nexec {command}\n")
        return load(path)

    server._load_module = load_relay
    host, port = flags["--tracker"].split(":")
    ports = int(flags["--port"]), int(flags["--port-end"])
    state = server.PopenRPCServerState(
        flags["--host"], *ports, tracker_addr=(host, int(port)), key=flags["--key"]
    )
    state.thread.join()


if __name__ == "__main__":
    if sys.argv[2:]:
        serve(sys.argv[1], dict(zip(sys.argv[2::2], sys.argv[3::2], strict=True)))
    else:
        stand_in_for_agent(json.loads(Path(sys.argv[1]).read_text()))

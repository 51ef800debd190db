"""Build agent.c for a target, and talk to it."""

import math
import os
import signal
import struct
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenset.backend.linker import linked
from tenset.measure.example import PERIOD
from tenset.measure.threads import POOL_SOURCES
from tenset.measure.timer import UNWRITTEN_BYTE
from tenset.runtime.instructions import Flag
from tenset.system.worker import CallFailed, CallTimedOut

HEADER = struct.Struct("<3q")
POOL = 0  # the slot that cold weights come from
_FOLDER = Path(__file__).parent
_LATE = 2
_TRANSFER_SECONDS = 600

Exchange = Callable[[bytes, float], bytes]  # a request and its time limit, to the reply


class Request(IntEnum):
    STORE = 0
    FETCH = 1
    OPEN = 2
    TIME_KERNEL = 3
    TIME_NETWORK = 4
    READ_FILE = 5
    HAS_FEATURE = 6
    GATHER = 7
    COMPARE = 8
    FIND_SHAPES = 9
    TIME_SHARES = 10


_THREADED = Request.TIME_KERNEL, Request.TIME_NETWORK, Request.FIND_SHAPES  # by their second word


class Programs(NamedTuple):
    agent: bytes
    relay: bytes


class Identity(NamedTuple):
    triple: str  # this and the next are empty where the server's TVM has no LLVM
    cpu: str


class Hardware(NamedTuple):
    model: str
    cores: int
    features: frozenset[str]
    most_threads: int  # that can run at once


def build_agent(architecture: str, purpose: str) -> bytes:
    sources = _FOLDER / "agent.c", *POOL_SOURCES
    # Kernels find the mathematical functions in the agent, and where to announce a launch.
    libraries = "-rdynamic", "-Wl,--no-as-needed", "-lm", "-ldl"
    return linked(architecture, purpose, ["-O2", *sources, *libraries])


def build_programs(architecture: str, purpose: str) -> Programs:
    relay = linked(architecture, purpose, ["-shared", _FOLDER / "relay.c", "-ldl"])
    return Programs(build_agent(architecture, purpose), relay)


def periodic_rows(array: np.ndarray) -> np.ndarray | None:
    """An example's input repeats as a whole, and Winograd's weights in each of their rows."""
    for axis in range(array.ndim):
        if (length := math.prod(array.shape[axis:])) > PERIOD:
            rows = array.reshape(-1, length)
            if rows[0, 0] == rows[0, PERIOD] and np.array_equal(
                rows[:, PERIOD:], rows[:, :-PERIOD]
            ):
                return rows
    return None


class Agent:
    """A request that fails raises CallFailed, and all slots are then empty."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self.most_threads = sys.maxsize  # that its machine can run at once

    def ask(
        self,
        kind: Request,
        words: Sequence[int],
        *data: bytes | memoryview,
        seconds: float = _TRANSFER_SECONDS,
    ) -> bytes:
        if kind in _THREADED:
            words = [words[0], min(words[1], self.most_threads), *words[2:]]
        header = HEADER.pack(kind, len(words), sum(map(len, data)))
        reply = self._exchange(b"".join([header, np.array(words, "<i8").data, *data]), seconds)
        (status, ended_by, _), text = HEADER.unpack_from(reply), reply[HEADER.size :]
        if status == _LATE:
            raise CallTimedOut("it took too long")
        if status:
            raise CallFailed(text.decode(errors="replace") or signal.strsignal(ended_by or 9))
        return text

    def store(self, slot: int, array: np.ndarray) -> None:
        rows = periodic_rows(array)
        start = array if rows is None else rows[:, :PERIOD]
        count = 1 if rows is None else len(rows)
        data = np.ascontiguousarray(start).reshape(-1).view(np.uint8).data
        self.ask(Request.STORE, [slot, count, array.nbytes // count], data)

    def fill(self, slot: int, nbytes: int, byte: int = UNWRITTEN_BYTE) -> None:
        self.ask(Request.STORE, [slot, 1, nbytes], bytes([byte])[:nbytes])

    def fetch(self, slot: int, like: np.ndarray) -> np.ndarray:
        data = self.ask(Request.FETCH, [slot, like.nbytes])
        return np.frombuffer(data, like.dtype).reshape(like.shape)

    def gather(
        self,
        slot: int,
        source: int,
        itemsize: int,
        shape: Sequence[int],
        tables: Sequence[np.ndarray],
    ) -> None:
        """`source[sum(tables)]`, where each table broadcasts to `shape`."""
        tables = [np.ascontiguousarray(each, "<i4") for each in tables]
        starts = np.cumsum([0, *(each.size for each in tables[:-1])])
        steps = np.array([np.broadcast_to(each, shape).strides for each in tables]).T // 4
        head = [slot, source, math.prod(shape), len(shape), len(tables), itemsize]
        words = [*head, *starts, *np.column_stack([shape, steps]).ravel()]
        self.ask(Request.GATHER, words, *(each.tobytes() for each in tables))

    def largest_difference(self, slot: int, other: int, floats: int) -> float:
        return float(np.frombuffer(self.ask(Request.COMPARE, [slot, other, floats]), "<f4")[0])

    def open(self, slot: int, function: str, library: bytes) -> None:
        self.ask(Request.OPEN, [slot, len(function)], function.encode(), library)

    def read(self, path: str) -> str:
        return self.ask(Request.READ_FILE, [], os.fsencode(path)).decode(errors="replace")

    def has(self, feature: Flag) -> bool:
        return bool(self.ask(Request.HAS_FEATURE, feature))

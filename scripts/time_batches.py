#!/usr/bin/env python3
"""Time the batches that records_elsewhere.py packed into this file's folder. It resumes if stopped.

It needs NumPy and SciPy, and neither tenset nor a compiler. It is the twin of
tenset/measure/timer.py, for kernels that have been checked.
"""

import argparse
import ctypes
import json
import lzma
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from interleaved_times import interleaved_seconds

_HUGE_PAGE_BYTES = 2 << 20


def allocate(nbytes: int) -> np.ndarray:
    region = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    region.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(region, np.uint8)
    return whole[-whole.ctypes.data % _HUGE_PAGE_BYTES :][:nbytes]


def repeated(start: str, nbytes: int) -> np.ndarray:
    array = allocate(nbytes)
    array[:] = np.resize(np.frombuffer(bytes.fromhex(start), np.uint8), nbytes)
    return array


class Timer:
    def __init__(self, folder: Path) -> None:
        self.settings = json.loads((folder / "settings.json").read_text())
        self.threads = ctypes.CDLL(str(folder / "threads.so"), ctypes.RTLD_GLOBAL)
        self._cycle_bytes, self._cursor = self.settings["cycle_bytes"], 0
        self._weights = allocate(2 * self._cycle_bytes)
        self._weights.fill(self.settings["weight_byte"])

    def load(self, path: Path) -> ctypes.CDLL:
        with tempfile.NamedTemporaryFile(suffix=path.stem) as file:
            file.write(lzma.decompress(path.read_bytes()))
            file.flush()
            library = ctypes.CDLL(file.name)
        for name, ours in self.settings["context"].items():
            if hasattr(library, f"__{name}"):
                address = ctypes.cast(self.threads[ours], ctypes.c_void_p).value
                ctypes.c_void_p.in_dll(library, f"__{name}").value = address
        return library

    def turns(self, library: ctypes.CDLL, batch: dict[str, Any]) -> Callable[[int], list[float]]:
        arrays = [repeated(*each) for each in batch["arrays"]]
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * len(arrays))
        calls = [(signature((name, library)), weights) for name, weights in batch["kernels"]]
        return lambda number: self._runs(*calls[number], [x.ctypes.data for x in arrays])

    def _runs(
        self, function: Callable[..., int], weights: list[list[int]], addresses: list[int]
    ) -> list[float]:
        samples, seconds, first = list[float](), self.settings["seconds"], self._weights.ctypes.data
        while len(samples) < 2 or (sum(samples) < seconds and len(samples) < self.settings["runs"]):
            self._cursor *= self._cursor < self._cycle_bytes
            for position, nbytes in weights:
                addresses[position] = first + self._cursor
                self._cursor += nbytes
            start = time.perf_counter()
            status = function(*addresses)
            samples.append(time.perf_counter() - start)
            if status:
                raise RuntimeError("a kernel reported a failure")
            if samples[0] > 10 * seconds:
                return samples  # so slow that a warm-up changes nothing
        return samples[1:]


def time_batches(folder: Path, output: Path, counts: list[int]) -> None:
    lines = output.read_text().splitlines() if output.exists() else []
    done = {(each["task"], each["threads"]) for each in map(json.loads, lines)}
    timer = Timer(folder)
    for path in sorted(folder.glob("batches/[0-9]*.json")):  # not the draft of a killed pack
        batch = json.loads(path.read_text())
        if waiting := [count for count in counts if (batch["task"], count) not in done]:
            turn = timer.turns(timer.load(path.with_suffix(".so.xz")), batch)
            measure = partial(interleaved_seconds, len(batch["kernels"]), turn, batch["task"])
            for count in waiting:
                timer.threads.use_threads(count)
                result = {"task": batch["task"], "threads": count, "seconds": measure()}
                with output.open("a") as file:
                    print(json.dumps(result | {"timestamp": round(time.time())}), file=file)


if __name__ == "__main__":
    here, cpus = Path(__file__).resolve().parent, len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[cpus], metavar="N")
    parser.add_argument("--output", type=Path, default=here / "times.jsonl")
    given = parser.parse_args()
    if not 1 <= min(given.threads) <= max(given.threads) <= cpus:
        parser.error(f"--threads must be from 1 to this machine's {cpus}")
    time_batches(here, given.output, given.threads)

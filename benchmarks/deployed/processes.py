"""What a new process pays: to install a wheel, to get its first result, and in memory."""

import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import tenset
from benchmarks.deployed.files import NETWORKS, Files
from benchmarks.published_models import rapidocr
from tenset.measure.timing import time_in_turns

_TURNS, _PROCESSES = 15, 8
_SERVER = """
import sys, time
import numpy as np
feed = {{name: np.frombuffer(open(path, "rb").read(), kind).reshape(shape)
        for name, path, kind, shape in {inputs!r}}}
start = time.perf_counter()
import {module} as runtime
session = runtime.InferenceSession({path!r})
session.run(None, feed)
print(time.perf_counter() - start, flush=True)
sys.stdin.read()
"""


def install(files: Files) -> Iterator[str]:
    return (_installed(files, network) for network in ("ocr_cls", "ocr_det"))


def _installed(files: Files, network: str) -> str:
    with tempfile.TemporaryDirectory(dir=files.folder) as name:
        folder = Path(name)
        rapidocr.WORKLOAD.networks[network](folder / "model.onnx")
        wheel = tenset.compile(folder / "model.onnx", folder / "model.whl", n_trials=0).output
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        pip, empty = [folder / "env/bin/python", "-m", "pip", "--quiet"], _megabytes(folder / "env")
        subprocess.run([*pip, "install", "--report", folder / "report", str(wheel)], check=True)
        report = json.loads((folder / "report").read_text())
        names = sorted(each["metadata"]["name"] for each in report["install"])
        script = "import model; model.InferenceSession().get_inputs()"
        subprocess.run([folder / "env/bin/python", "-c", script], check=True)
        (package,) = folder.glob("env/lib/*/site-packages/model")
        return (
            f"The wheel of {network} installs {' and '.join(names)}. The environment has "
            f"{_megabytes(folder / 'env'):.1f} MB: {empty:.1f} before, and "
            f"{_megabytes(package):.1f} in the model's package"
        )


def _megabytes(folder: Path) -> float:
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def start(files: Files) -> Iterator[str]:
    for network in NETWORKS:
        scripts = _scripts(files, network)
        turns = [[_first_result(script) for script in scripts] for _ in range(_TURNS + 1)][1:]
        (ours, our_part), (theirs, their_part) = np.median(turns, axis=0) * 1e3
        yield (
            f"{network}, from process start to the first result: {ours:.0f} ms over ONNX Runtime's "
            f"{theirs:.0f} is {ours / theirs:.2f}; after NumPy is imported, {our_part:.0f} over "
            f"{their_part:.0f} is {our_part / their_part:.2f}"
        )


def memory(files: Files) -> Iterator[str]:
    """A page that n processes share counts 1/n in each."""
    for network in NETWORKS:
        library, totals = files.library(network), []
        for script in _scripts(files, network):
            with ExitStack() as stack:
                servers = [stack.enter_context(_started(script)) for _ in range(_PROCESSES)]
                assert all(server.stdout and server.stdout.readline() for server in servers)
                maps = [x for each in servers for x in psutil.Process(each.pid).memory_maps()]
            totals.append(sum(each.pss for each in maps))
            if own := sum(each.pss for each in maps if each.path == str(library)):
                copies = own / library.stat().st_size
        yield (
            f"{network}, in {_PROCESSES} processes: {copies:.2f} copies of the library, and "
            f"{totals[0] / 1e6:.0f} MB in all against ONNX Runtime's {totals[1] / 1e6:.0f}"
        )


def pages(files: Files) -> Iterator[str]:
    """Two loads of one file would share the copy, so each has a file of its own."""
    for network, folder in itertools.product(NETWORKS, (files.folder, Path("/dev/shm"))):
        library, feed = files.library(network), files.feed(network)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            with Path(shutil.copy(library, name)).open("rb") as file:  # as after a restart
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            pair = tenset.load(file.name), tenset.load(library, huge_pages=True)
            mapped, copied = time_in_turns([partial(each, feed) for each in pair], 15)
            found = re.search(r"FilePmdMapped: +(\d+)", Path("/proc/self/smaps_rollup").read_text())
        del pair
        share = int(found[1]) * 1024 / library.stat().st_size if found else 0
        yield (
            f"{network}, from {folder}, {share:.0%} in huge pages: "
            f"{statistics.median(mapped) / statistics.median(copied):.3f} of the time of a copy"
        )


def _scripts(files: Files, network: str) -> list[str]:
    """Ours, and then ONNX Runtime's."""
    inputs = []
    for name, array in files.feed(network).items():
        array.tofile(path := files.folder / f"{network}.{name}.raw")
        inputs.append((name, str(path), array.dtype.name, array.shape))
    paths = {"tenset": files.library(network), "onnxruntime": files.onnx(network)}
    return [_SERVER.format(inputs=inputs, module=x, path=str(path)) for x, path in paths.items()]


def _started(script: str) -> subprocess.Popen:
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its .pyc files
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes)


def _first_result(script: str) -> tuple[float, float]:
    """The seconds from the process's start, and from when it had NumPy."""
    begun = time.perf_counter()
    with _started(script) as server:
        assert server.stdout
        own_seconds = float(server.stdout.readline())
        return time.perf_counter() - begun, own_seconds

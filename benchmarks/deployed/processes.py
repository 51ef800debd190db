"""What a new process pays: to install a wheel, to get its first result, and in memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import psutil

import tenset
from benchmarks.deployed.files import NETWORKS, Files
from tenset.frontend import zoo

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
    with tempfile.TemporaryDirectory(dir=files.folder) as name:
        folder = Path(name)
        onnx.save(zoo.build("mobilenet_v3"), folder / "model.onnx")
        wheel = tenset.compile(folder / "model.onnx", folder / "model.whl", n_trials=0).output
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python", "--quiet"]
        subprocess.run([*pip, "install", "--report", folder / "report", str(wheel)], check=True)
        report = json.loads((folder / "report").read_text())
        names = sorted(each["metadata"]["name"] for each in report["install"])
        script = "import model; model.InferenceSession().get_inputs()"
        subprocess.run([folder / "env/bin/python", "-c", script], check=True)
        sizes = {x: x.lstat().st_size for x in (folder / "env").rglob("*") if x.is_file()}
        own = sum(size for path, size in sizes.items() if path.name == "model.so")
        yield (
            f"MobileNetV3's wheel installs {' and '.join(names)}: "
            f"{sum(sizes.values()) / 1e6:.0f} MB in all, of which its library is {own / 1e6:.0f}"
        )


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
    """Two loads of one file would share the copy, so that one has a file of its own."""
    from tenset.measure.timing import time_in_turns

    for network in NETWORKS:
        path, feed = files.library(network), files.feed(network)
        for state in ("as it was written", "read again from disk"):
            if "disk" in state:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with tempfile.NamedTemporaryFile(dir=files.folder, suffix=".so") as twin:
                (mapped := tenset.load(path))(feed)
                twin.write(path.read_bytes())
                twin.flush()
                copied = tenset.load(twin.name, huge_pages=True)
                calls = [lambda x=x, feed=feed: x(feed) for x in (mapped, copied)]
                ours, huge = map(statistics.median, time_in_turns(calls, 10))
            del mapped, copied, calls
            yield f"{network}, {state}: mapped weights take {ours / huge:.3f} of the time of a copy"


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

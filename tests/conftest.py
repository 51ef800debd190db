import contextlib
import json
import lzma
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tenset.backend.cuda.device import gpu_target
from tenset.cli import main
from tenset.errors import TensetError
from tenset.measure import threads
from tenset.records.tenset_tasks import read_tenset_tasks

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session", autouse=True)
def thread_pools():
    """Before a test hides the compiler from ours, or lets TVM's pin the tests' own thread."""
    threads.ensure_threads_configured()
    threads._configure_tvm(2)


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "public").is_dir():
        pytest.skip("needs the public data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def unpack_public(shared, tmp_path_factory):
    def unpack(name):
        folder = tmp_path_factory.mktemp(name)
        with tarfile.open(shared / "public" / f"{name}.tar.xz") as archive:
            archive.extractall(folder)
        return folder

    return unpack


@pytest.fixture(scope="session")
def public_cpu(unpack_public):
    """TenSet's `dataset` folder."""
    return unpack_public("tenset_cpu") / "dataset"


@pytest.fixture(scope="session")
def public_logs(unpack_public):
    return unpack_public("logs") / "logs"


@pytest.fixture(scope="session")
def public_gpu(unpack_public):
    return unpack_public("tenset_gpu") / "dataset"


@pytest.fixture
def gpu(monkeypatch):
    """This machine's, or else a stand-in that runs CUDA's source on the CPU."""
    try:
        gpu_target()
    except TensetError:
        monkeypatch.setenv("PATH", str(Path(__file__).parent / "backend" / "mock_cuda"), ":")


@pytest.fixture(scope="session")
def run_tenset():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "tenset", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run


@pytest.fixture
def one_builder(monkeypatch):
    """Each takes seconds to import TVM, and the other core is busy with other tests."""
    monkeypatch.setattr("tenset.measure.device._MAX_BUILDERS", 1)


@pytest.fixture
def call_tenset(capfd, monkeypatch, one_builder):
    """`run_tenset` for half the time: in this process, and with short last timings."""
    monkeypatch.setattr("tenset.tuning.build._TIMING_SECONDS", 0.05)

    def call(*arguments, cwd="."):
        capfd.readouterr()
        with contextlib.chdir(cwd):
            try:
                status = main(list(map(str, arguments)))
            except SystemExit as stop:
                status = stop.code
        return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())

    return call


@pytest.fixture(scope="session")
def reference_nests(shared, public_cpu):
    """(graph, steps, Ansor's stages) of each reference record."""
    tasks = {
        task.key: task
        for path in sorted((public_cpu / "network_info").iterdir())
        for task in read_tenset_tasks(path)
    }
    with lzma.open(shared / "reference" / "loop_nests.jsonl.xz") as file:
        rows = [json.loads(line) for line in file]
    return [
        (tasks[row["record"]["i"][0][0]].graph, row["record"]["i"][1][1], row["stages"])
        for row in rows
    ]

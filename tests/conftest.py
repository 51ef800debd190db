import contextlib
import json
import lzma
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import pytest

from tenset.backend.cuda.on_cpu import write_driver
from tenset.cli import main
from tenset.measure import threads
from tenset.measure.devices.cpu import Cpu
from tenset.records.tenset_tasks import read_tenset_tasks
from tenset.system.imports import claim_process, import_quickly
from tenset.system.worker import Worker
from tests import quick

SHARED = Path(__file__).resolve().parents[2] / "shared"
MOCK_CUDA = Path(__file__).parent / "backend" / "mock_cuda"
REAL_NVCC = shutil.which("nvcc")


def pytest_collection():
    """Before a test's module imports TVM, and PyTorch with it."""
    claim_process()
    import_quickly("tvm")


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


@pytest.fixture(scope="session")
def mock_driver(tmp_path_factory):
    return write_driver(tmp_path_factory.mktemp("mock_gpu"), 90, MOCK_CUDA / "mock_gpu.c")


def _use_mock(patch, driver):
    """An sm_90 that runs CUDA's source on the CPU, with an nvcc that builds it for that."""
    patch.setenv("PATH", str(MOCK_CUDA), ":")
    patch.setenv("TENSET_LIBCUDA", str(driver))
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return driver


@pytest.fixture
def gpu_mocked(monkeypatch, mock_driver):
    return _use_mock(monkeypatch, mock_driver)


@pytest.fixture(scope="module")
def mock_gpu(mock_driver):
    """`gpu_mocked` for a whole module."""
    with pytest.MonkeyPatch.context() as patch:
        yield _use_mock(patch, mock_driver)


@pytest.fixture
def gpu(request):
    """This machine's, or else the mock."""
    if not (REAL_NVCC and Path("/dev/nvidiactl").exists()):
        request.getfixturevalue("gpu_mocked")


@pytest.fixture(scope="session")
def run_tenset():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "tenset", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run


@pytest.fixture(scope="session")
def lasting_builder():
    with contextlib.closing(quick.LastingBuilder()) as pool:
        pool.start()
        yield pool


@pytest.fixture(scope="session")
def quicken(lasting_builder):
    """`quick_runs` as a function of a MonkeyPatch, for fixtures of a wider scope."""
    with contextlib.closing(Worker(Cpu.timer)) as timer:
        timer.start()
        yield partial(quick.quicken, builder=lasting_builder, timer=timer)


@pytest.fixture
def quick_runs(quicken, monkeypatch):
    quicken(monkeypatch)


@pytest.fixture(scope="session")
def no_torch_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("no_torch")
    (folder / "torch.py").write_text("raise ImportError('hidden by the tests')")
    return folder


@pytest.fixture(scope="module")
def without_torch(no_torch_path):
    """For TVM's own programs, which would each spend seconds on importing it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(no_torch_path), ":")
        yield


@pytest.fixture
def call_tenset(capfd, quick_runs):
    """`run_tenset` for a fraction of the time: in this process."""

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

"""A network that is tuned on the mock GPU, and all the ways to call its library."""

import ctypes
import gc
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm_ffi

import tenset
from benchmarks.deployed.c_api import CallError, Context, Status
from tenset.backend.linker import DRIVER
from tenset.frontend.onnx_runtime import open_session
from tenset.records.tuning_log import read_tuning_log
from tests.conftest import REAL_NVCC
from tests.models_for_tests import model_of

MODEL = model_of(
    "int64[6] ids, float[6,16] x",
    "a = Gather(table, ids) b = Add(a, x) c = MatMul(b, w) y = Softmax(c)",
    table=(50, 16),
    w=(16, 12),
)
IDS, X = np.arange(6) * 9, np.random.default_rng(0).random((6, 16), np.float32)


@pytest.fixture(scope="module")
def tuned(mock_gpu, quicken, tmp_path_factory):
    onnx.save(MODEL, model := tmp_path_factory.mktemp("gpu") / "model.onnx")
    with pytest.MonkeyPatch.context() as patch:
        quicken(patch)
        files = {"output": model.with_suffix(".so"), "log_file": model.with_suffix(".json")}
        return tenset.compile(model, target="cuda", n_trials=6, **files)


@pytest.fixture(scope="module")
def expected():
    return open_session(MODEL, 1).run(None, {"ids": IDS, "x": X})[0]


@pytest.fixture
def counter(mock_gpu):
    return lambda name: ctypes.c_long.in_dll(ctypes.CDLL(mock_gpu), name).value


class OnGpu:
    """The mock's memory is the host's."""

    def __init__(self, array, device=0):
        self.array, self._device = array, (2, device)

    def __dlpack_device__(self):
        return self._device

    def __dlpack__(self, *, stream=None, **_):
        self.stream, capsule = stream, self.array.__dlpack__()
        pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self._device
        return capsule


def test_its_trials_are_a_gpus_records_and_it_gives_the_references_numbers(tuned, expected):
    log = read_tuning_log(Path(tuned.log_file))
    assert str(log.task_file.target) == "cuda -arch=sm_90 -model=mock-gpu -multiprocessors=1"
    assert [trial.error for trial in log.trials] == [0] * 6
    assert tuned.ran_on_gpu and tuned.latency_ms > 0 and tuned.max_relative_error < 1e-5
    np.testing.assert_allclose(tenset.load(tuned.output)(IDS, X), expected, 1e-5)


def test_a_run_is_one_graph_and_allocates_nothing_and_unloading_frees_all(tuned, counter):
    gc.collect()
    before, library = counter("live_allocations"), tenset.load(tuned.output)
    for inputs in ((IDS, X), (IDS, OnGpu(X))):
        library(*inputs)
        allocations, launches = counter("allocations"), counter("graph_launches")
        library(*inputs)
        assert (counter("allocations"), counter("graph_launches")) == (allocations, launches + 1)
    del library
    gc.collect()
    assert counter("live_allocations") == before


def test_arrays_stay_on_the_gpu_through_dlpack(tuned, expected):
    library = tenset.load(tuned.output)
    y = library(IDS, x := OnGpu(X))
    assert x.stream == 1 and (y.shape, y.dtype) == ((6, 12), np.float32)
    shared, kept = tvm_ffi.from_dlpack(y), y.numpy()
    assert (str(shared.device), tuple(shared.shape)) == ("cuda:0", (6, 12))
    del y
    other = library(IDS, OnGpu(X * 2))  # would take y's memory, if the capsule had not kept it
    now = np.ctypeslib.as_array((ctypes.c_float * 72).from_address(shared.data_ptr()))
    assert now.tolist() == kept.ravel().tolist() != np.asarray(other).ravel().tolist()
    np.testing.assert_allclose(kept, expected, 1e-5)
    assert library(IDS, X * 2, out=shared) is shared
    np.testing.assert_array_equal(now.reshape(6, 12), pickle.loads(pickle.dumps(other)))
    np.testing.assert_array_equal(library(OnGpu(IDS), X, out=np.empty((6, 12), "f")), kept)


@pytest.mark.parametrize(
    ("ids", "x", "words"),
    [
        (IDS, OnGpu(X.astype(float)), r"input 'x' is float64\[6, 16\]; pass float32\[6, 16\]"),
        (IDS, OnGpu(X[:3]), r"is float32\[3, 16\]"),
        (IDS, OnGpu(np.asfortranarray(X)), "is not contiguous"),
        (IDS, OnGpu(X, 1), "is on GPU 1"),
        (IDS + 5, X, "index"),
    ],
)
def test_bad_inputs_are_refused_and_the_next_call_works(tuned, expected, ids, x, words):
    library = tenset.load(tuned.output)
    with pytest.raises(tenset.TensetError, match=words):
        library(ids, x)
    np.testing.assert_allclose(library(IDS, X), expected, 1e-5)


def test_a_state_refuses_arrays_on_the_gpu_at_any_step(tuned):
    state = tenset.load(tuned.output).state({})
    state(IDS, X)
    with pytest.raises(tenset.TensetError, match="'x' is a OnGpu, which NumPy cannot read"):
        state(IDS, OnGpu(X))


@pytest.mark.parametrize(
    ("providers", "words"),
    [
        (["CPUExecutionProvider"], "runs there whatever the providers"),
        ([("CUDAExecutionProvider", {"device_id": 1})], "device_id is ignored"),
    ],
)
def test_a_session_warns_of_another_device(tuned, providers, words):
    with pytest.warns(UserWarning, match=words) as warned:
        tenset.InferenceSession(tuned.output, providers=providers)
    assert warned[0].filename == __file__


def test_callers_at_once_get_their_own_answers(tuned):
    library = tenset.load(tuned.output)
    alone = [library(IDS, X * n) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = [*pool.map(lambda n: library(IDS, X * (n % 4)), range(200))]
    assert all(np.array_equal(each, alone[n % 4]) for n, each in enumerate(together))


def test_the_header_a_session_and_tvm_run_it(tuned, expected, monkeypatch):
    assert "model_run(" in Path(tuned.header).read_text()
    with Context(tuned.output) as context:
        np.testing.assert_allclose(context.run(IDS, X)[0], expected, 1e-5)
        context.call("release_memory")
        monkeypatch.setenv("MOCK_GPU", "full")
        with pytest.raises(CallError, match=r"the GPU has 0\.0 MB free") as refusal:
            context.run(IDS, X)
        assert refusal.value.status == Status.NO_MEMORY
        monkeypatch.delenv("MOCK_GPU")
        np.testing.assert_allclose(context.run(IDS, X)[0], expected, 1e-5)
    session = tenset.InferenceSession(tuned.output, providers=["CUDAExecutionProvider"])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    np.testing.assert_allclose(session.run(None, {"ids": IDS, "x": X})[0], expected, 1e-5)
    y = np.empty((6, 12), np.float32)
    tvm_ffi.load_module(tuned.output).main(*map(tvm_ffi.from_dlpack, (IDS, OnGpu(X), y)))
    np.testing.assert_allclose(y, expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("CUDA_VISIBLE_DEVICES", "", "no GPU among CUDA_VISIBLE_DEVICES=; name one"),
        ("MOCK_GPU", "old", r"driver here is for CUDA 11\.8, and the kernels need 12\.0; update"),
        ("MOCK_GPU", "small", r"are for sm_90, and this GPU \(Mock GPU\) is sm_75; tune again"),
        ("TENSET_LIBCUDA", "/nowhere/libcuda.so", "correct TENSET_LIBCUDA"),
        ("TENSET_LIBCUDA", "libm.so.6", "there is no GPU here"),
    ],
)
def test_a_machine_that_cannot_run_it_says_why(tuned, monkeypatch, tmp_path, name, value, words):
    monkeypatch.setenv(name, value)
    with pytest.raises(tenset.TensetError, match=f"model.so: .*{words}"):
        tenset.load(shutil.copy(tuned.output, tmp_path))


def test_a_forked_child_is_told_to_load_it_again(tuned):
    library = tenset.load(tuned.output)
    library(IDS, X)
    if not (child := os.fork()):
        try:
            library(IDS, X)
        except tenset.TensetError as error:
            os._exit(7 * ("does not survive a fork" in str(error)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_its_log_makes_a_wheel_that_bench_profiles_and_a_dataset(tuned, call_tenset):
    folder = Path(tuned.output).parent
    flags = "--network", "model.onnx", "--target", "cuda", "--log-file", "model.json"
    again = call_tenset("tune", *flags, "--eval-only", "--output", "on_gpu.whl", cwd=folder)
    assert "on the GPU, with the copies" in again.stdout, again.stderr
    on_cpu = call_tenset("tune", *flags[:2], *flags[4:], "--eval-only", cwd=folder)
    assert on_cpu.returncode == 1 and "was measured on a GPU" in on_cpu.stderr
    (wheel,) = folder.glob("*.whl")
    bench = call_tenset("bench", wheel, "--against", "model.onnx", "--profile", cwd=folder)
    assert re.search(r"launches +softmax 6x12", bench.stdout), bench.stdout + bench.stderr
    shutil.unpack_archive(wheel, folder / "site", "zip")
    script = "import numpy, on_gpu; print(on_gpu.load()([0] * 6, numpy.ones((6, 16), 'f')).sum())"
    total = subprocess.check_output([sys.executable, "-c", script], cwd=folder / "site")
    assert float(total) == pytest.approx(6)
    made = call_tenset("make-dataset", "--logs", "model.json", "--min-sample-size", 1, cwd=folder)
    assert made.returncode == 0 and "6 records" in made.stdout, made.stdout + made.stderr


def test_its_log_starts_another_search_that_learns_and_gets_a_report(tuned, call_tenset, tmp_path):
    flags = "--load-log", tuned.log_file, "--cost-model", "xgb", "--n-trials", 6, "--json"
    model = Path(tuned.output).with_suffix(".onnx")
    done = call_tenset("tune", "--network", model, "--target", "cuda", *flags, cwd=tmp_path)
    assert json.loads(done.stdout)["loaded_tasks"] == tuned.tasks, done.stderr
    assert call_tenset("report", "model-B1-cuda.json", cwd=tmp_path).returncode == 0
    assert "mock-gpu" in next(tmp_path.glob("*.html")).read_text()


@pytest.mark.skipif(not REAL_NVCC, reason="needs the toolkit's cuda.h")
def test_our_declarations_are_those_of_cuda_h(tmp_path):
    """Each function has as many arguments, each of the same size and kind."""
    ours = (DRIVER / "cuda" / "gpu.h").read_text()
    ours = ours[
        ours.index("typedef unsigned long long Address") : ours.index("#define CUDA_POINTER")
    ]
    numbers = {
        "OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
        "STUB_LIBRARY": "CUDA_ERROR_STUB_LIBRARY",
        "NO_DEVICE": "CUDA_ERROR_NO_DEVICE",
        "NO_BINARY": "CUDA_ERROR_NO_BINARY_FOR_GPU",
        "NEWER_PTX": "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
        "DRIVER_MISMATCH": "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        "MULTIPROCESSORS": "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
        "CAPABILITY_MAJOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
        "CAPABILITY_MINOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    }
    fields = {"function": "func", "grid": "gridDimX", "block": "blockDimX"}
    fields |= {"shared_bytes": "sharedMemBytes", "arguments": "kernelParams", "extra": "extra"}
    checks = [f"(int){a} == (int){b}" for a, b in numbers.items()]
    checks += [f"offsetof(KernelNode, {a}) == offsetof(Node, {b})" for a, b in fields.items()]
    (tmp_path / "a.cpp").write_text(f"""
#include <cuda.h>
#include <stddef.h>
#include <type_traits>
{ours}
typedef CUDA_KERNEL_NODE_PARAMS_v1 Node;
template <class A, class B> constexpr bool alike =
    sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;
template <class... A, class... B> constexpr bool same(int (*)(A...), CUresult (*)(B...)) {{
  return (alike<A, B> && ...);
}}
#define SAME(name, ...) static_assert(same((int (*)(__VA_ARGS__))0, (decltype(&name))0), #name);
CUDA_FUNCTIONS(SAME)
static_assert(sizeof(KernelNode) == sizeof(Node) && {" && ".join(checks)});""")
    subprocess.run([REAL_NVCC, "-std=c++17", "-c", "a.cpp"], cwd=tmp_path, check=True)

import json
import re
import subprocess
from dataclasses import replace

import onnx
import pytest

from benchmarks.loopback import HOST, KEY, Tracker
from tenset.backend.compiled import CompiledKernel
from tenset.backend.cuda import nvcc, on_cpu
from tenset.measure.device import DeviceOptions, Measurement
from tenset.measure.devices import open_device
from tenset.records.record import MeasureErrorNo
from tenset.runtime.elf import read_elf, read_section
from tenset.search.space import Space
from tenset.templates.config_log import read_configs
from tests.conftest import REAL_NVCC
from tests.gpu_runs import H100, SM_90, gpu_task
from tests.models_for_tests import model_of, small_cnn

pytestmark = pytest.mark.usefixtures("quick_runs", "without_torch")
TASK = gpu_task("float[32,64] x", "y = MatMul(x, w)", w=(64, 32))
TILE = {"sketch": ("matrix", "tiles"), "tile_y": (4, 8, 1), "tile_x": (1, 8, 4), "step": 8}
TILED = TASK.paired(Space(TASK, H100, 0).sample(TILE | {"threads": 128}).program)


def spoilt(compiled, driver, how):
    """A kernel whose fat binary makes the mock do that."""
    name = f"tenset_{how:_<16}"
    driver.with_name(f"{name}.{how}").touch()
    return replace(compiled, kernel=replace(compiled.kernel, object_code=name.encode()))


def assert_each_failure_costs_one_trial(device, driver):
    good = nvcc.compile_kernel(*TILED, SM_90)
    kernels = spoilt(good, driver, "faults"), good, spoilt(good, driver, "hangs"), good
    results = [device.run(TASK.graph, [Measurement(each)], 1 << 20)[0] for each in kernels]
    errors = MeasureErrorNo.RUNTIME_DEVICE_ERROR, 0, MeasureErrorNo.RUN_TIMEOUT_ERROR, 0
    assert tuple(each.error for each in results) == errors
    assert "the GPU failed" in results[0].message and 0 < results[3].latency_seconds < 1


def test_a_kernel_that_faults_or_hangs_costs_one_trial(gpu_mocked):
    with open_device(DeviceOptions(SM_90, run_timeout=2)) as device:
        assert_each_failure_costs_one_trial(device, gpu_mocked)


def test_a_servers_gpu_is_tuned_with_templates_and_outlives_bad_kernels(
    gpu_mocked, call_tenset, tmp_path, monkeypatch
):
    onnx.save(small_cnn(), tmp_path / "cnn.onnx")
    with Tracker() as tracker:
        tracker.serve(1)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # here, and not there
        flags = "--target", "cuda", "--tuner", "xgb", "--n-trials", 8, "--json", *tracker.flags
        done = call_tenset("tune", "--network", "cnn.onnx", *flags, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        where = f"{HOST}:{tracker.port}", KEY
        with open_device(DeviceOptions("cuda", 1, 60, 1, *where, takes_gpu=True)) as device:
            assert_each_failure_costs_one_trial(device, gpu_mocked)
    result = json.loads(done.stdout)
    assert result["ran_on_gpu"] and result["max_relative_error"] < 1e-4
    assert result["log_file"] == "cnn-B1-cuda.json"
    records = [*read_configs(tmp_path / result["kernel_log"])]
    assert {each.template for each in records} == {"tiles.cuda", "direct.cuda"}
    assert len(records) == 8 and not any(each.error for each in records)


def test_without_a_gpu_a_missing_barrier_and_a_stray_index_are_caught(gpu_mocked):
    kernel = nvcc.unbuilt(*TILED)
    barriers = [each.span() for each in re.finditer(r"__syncthreads\(\);", kernel.source)]
    # Before the stores to shared memory, after them, and before the slices are joined.
    sources = [kernel.source[:start] + kernel.source[end:] for start, end in barriers[:3]]
    sources.append(re.sub(r"(_parts\[)\d+\];", r"\g<1>1000];", kernel.source))
    built, graph = nvcc.built(kernel, SM_90), TILED[0]

    def measurement(number, source):
        symbol = f"tenset_{number:016}"
        library = on_cpu.library_of(source.replace(kernel.symbol, symbol))
        own = replace(built, symbol=symbol, on_cpu=library)
        return Measurement(CompiledKernel(own, graph, kernel.packings))

    with open_device(DeviceOptions(SM_90.with_options(arch="sm_100"))) as device:  # not the mock's
        kernels = [measurement(*each) for each in enumerate([kernel.source, *sources])]
        errors = [each.error for each in device.run(TASK.graph, kernels, 0, rounds=0)]
    wrong, fault = MeasureErrorNo.WRONG_ANSWER_ERROR, MeasureErrorNo.RUNTIME_DEVICE_ERROR
    assert errors == [0, wrong, wrong, wrong, fault]


@pytest.mark.skipif(not REAL_NVCC, reason="needs nvcc")
def test_without_a_gpu_nvcc_builds_a_library_that_is_checked_on_the_cpu(
    run_tenset, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    model = model_of("float[24,64] x", "a = MatMul(x, w) y = Softmax(a)", w=(64, 32))
    onnx.save(model, tmp_path / "m.onnx")
    flags = "--target", "cuda -arch=sm_90", "--n-trials", 0, "--output", "m.so"
    done = run_tenset("tune", "--network", "m.onnx", *flags, "--json", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert "It ran on no GPU" in done.stderr and not result["ran_on_gpu"]
    assert result["latency_ms"] is None and 0 < result["max_relative_error"] < 1e-5
    with (tmp_path / "m.so").open("rb") as file:
        elf = read_elf(file)
        assert read_section(file, elf.section(".nv_fatbin")).count(b"\x50\xed\x55\xba") == 2
    assert b"cuda" not in subprocess.check_output(["ldd", tmp_path / "m.so"])


OPEN = model_of("float[n,4] x", "y = Relu(x)")
HALF = model_of("float[2,4] x", "a = Cast<to=10>(x) b = Relu(a) y = Cast<to=1>(b)")
DOUBLE = model_of("double[2,4] x", "y = Cast<to=1>(x)")
IRREGULAR = model_of("float[4] x", "a = NonZero(x) y = Cast<to=1>(a)")


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (OPEN, [], "has open sizes, and a GPU needs fixed ones; fix them with --batch-size"),
        (HALF, [], "has float16, and a GPU takes only float32"),
        (DOUBLE, [], "has float64, and a GPU takes only float32"),
        (IRREGULAR, [], "has an irregular operator, 'a' (NonZero)"),
        (model_of("float[4] x", "y = RandomUniformLike(x)"), [], "has random numbers, which a GPU"),
        (model_of("float[0,4] x", "y = Relu(x)"), [], "has an empty output"),
        (model_of("float[4] x, int64[2] to", "y = Reshape(x, to)"), [], "values of an input"),
        (OPEN, ["--quantize", "int8"], "--quantize is for CPUs"),
        (OPEN, ["--cost-model", "xgb-no-update"], "the shipped model knows no GPU"),
        (OPEN, ["--target", "cuda -arch=90"], "'90' is not an architecture"),
        (OPEN, ["--target", "cuda -arch=sm_120"], "CUDA 12.4 does not compile for sm_120"),
        (OPEN, ["--target", "rocm"], "only for NVIDIA's"),
        (
            OPEN,
            ["--target", "cuda -arch=sm_100", "--n-trials", 9],
            "is sm_90, so nothing can be timed",
        ),
    ],
)
def test_what_a_gpu_cannot_do_is_one_line(gpu_mocked, call_tenset, tmp_path, model, flags, words):
    onnx.save(model, tmp_path / "m.onnx")
    usual = "--network", "m.onnx", "--target", "cuda", "--n-trials", 0
    done = call_tenset("tune", *usual, *flags, cwd=tmp_path)
    assert done.returncode == 1 and words in done.stderr.splitlines()[-1]


def test_no_nvcc_is_one_line(call_tenset, monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = call_tenset("tune", "--network", "dcgan", "--target", "cuda -arch=sm_90")
    assert done.returncode == 1 and "there is none on PATH; install the CUDA" in done.stderr

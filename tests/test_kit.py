"""benchmarks/kit.py, on a tiny network, and with CUDA's stand-in unless there is a GPU."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.kit_parts.cuda_programs import CASES, Case, pack_cuda
from benchmarks.kit_parts.folder import pack
from benchmarks.kit_parts.gpu_networks import GpuWish
from benchmarks.kit_parts.portable.weights import Arrays, digest_of, library_weights, seeded_values
from benchmarks.kit_parts.recipes import preparation
from tenset.backend.compiled import CompiledKernel
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.zoo.builder import Builder
from tenset.measure.device import Device
from tenset.records.tuning_log import read_tuning_log
from tenset.tuning.imported import tasks_of

MATMUL = Case("matmul", ((9, 7), (7, 11), (9, 11)), [{"tiles": [(1, 2, 2)] * 2, "depth": 4}])


def tiny_network():
    """Its filters are transposed and padded first, as the importer itself may do."""
    b, shape = Builder("tiny", 0), (24, 8, 3, 3)
    pads = b.constant(np.array([0, 1, 0, 0, 0, 0, 0, 0]))
    filters = b.transpose(b.weight((7, 24, 3, 3), 63, 1), 1, 0, 2, 3)
    operands = b.input("x", (1, 8, 6, 6)), b.apply("Pad", filters, pads, shape=shape), b.bias(24)
    b.output("y", b.apply("Conv", *operands, shape=(1, 24, 6, 6), pads=[1] * 4))
    return b.model


@pytest.fixture(scope="module")
def kit(tmp_path_factory, lasting_builder):
    folder = tmp_path_factory.mktemp("kit")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Device, "builders", property(lambda _: lasting_builder, lambda *_: None), False
        )
        patch.setattr("benchmarks.kit_parts.gpu_networks._EFFORT", 0.03)
        gpu = GpuWish("sm_90", 3)
        pack(folder, {"tiny": tiny_network}, {"here": "native"}, [2], 0, print, [MATMUL], gpu)
    return folder


@pytest.fixture
def run_kit(tmp_path):
    """Only NumPy and ONNX Runtime can be imported, so the kit must hold the rest."""
    (site := tmp_path / "site").mkdir()
    installed = np.__path__[0].removesuffix("numpy")
    for name in ("numpy", "numpy.libs", "onnxruntime"):
        (site / name).symlink_to(installed + name)

    def run(kit, *flags, **variables):
        command = [sys.executable, "-S", kit / "run.py", "--seconds", "0.01", *flags]
        variables = os.environ | {"PYTHONPATH": str(site)} | variables
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert not done.stderr
        return done.returncode, json.loads((tmp_path / "kit-results.json").read_text())

    return run


def test_a_kit_checks_and_times_its_parts_and_names_what_it_skips(kit, run_kit, gpu, tmp_path):
    status, results = run_kit(
        kit, "--threads", str(threads := min(len(os.sched_getaffinity(0)), 2))
    )
    assert (status, results["failures"], results["is_complete"]) == (0, [], True)
    assert results["skipped"] == ["torch: it is not installed"]
    runs = results["networks"]["tiny"]["runs"]
    assert [x["threads"] for x in runs] == [x["threads"] for x in results["launches"]]
    assert (runs[0]["threads"], runs[0]["efficiency"], runs[-1]["threads"]) == (1, 1, threads)
    for run in runs:
        assert max(run["error"], run["peers"]["onnxruntime"]["error"]) < 1e-4
        assert run["same_bits_each_run"] and run["kernels"]
    assert results["cuda"][0]["kernels"][0]["error"] < 1e-6
    on_gpu = results["gpu"]["tiny"]
    assert on_gpu["error"] < 1e-4 and on_gpu["same_bits_each_run"] and on_gpu["with_copies_ms"] > 0
    log = read_tuning_log(tmp_path / on_gpu["log"])
    latencies = [x["latency_us"] for task in on_gpu["tasks"] for x in task["programs"]]
    assert [trial.latency_seconds * 1e6 for trial in log.trials] == pytest.approx(latencies, 1e-3)
    assert len(latencies) >= 3 and log.task_file.target.option("multiprocessors")


def test_a_wrong_result_fails_the_run_and_the_other_parts_go_on(kit, run_kit, gpu, tmp_path):
    broken = shutil.copytree(kit, tmp_path / "broken")
    (path,) = broken.glob("networks/tiny/*/weights.json")
    weights = json.loads(path.read_text())
    del weights["recipes"][0]
    path.write_text(json.dumps(weights))
    (source,) = broken.glob("cuda/*.cu")
    source.write_text(source.read_text().replace("cudaError_t status =", "abort(); int status ="))
    (task, *_) = json.loads((broken / "networks/tiny/gpu/gpu.json").read_text())["tasks"]
    wrong = broken / "networks/tiny/gpu" / f"{task['programs'][0]['symbol']}.cu"
    wrong.write_text(wrong.read_text().replace("fmaf(", "fmaf(2 * "))
    parts = "tiny", "cuda", "gpu"
    status, results = run_kit(broken, "--only", *parts, "--threads", "1", "--peers")
    assert status == 1 and results["gpu"]["tiny"]["error"] < 1e-4
    assert [each.split(":")[0] for each in results["failures"]] == [
        f"tiny, {task['name']}, {wrong.stem}",
        "tiny (here), 1 thread",
        source.name,
    ]


def test_a_machine_without_a_compiler_skips_the_networks(kit, run_kit):
    status, results = run_kit(kit, "--only", "tiny", "--peers", CC="no-such-compiler")
    assert (status, results["networks"]) == (0, {})
    assert "no C compiler" in results["skipped"][0]


def test_rearranged_weights_are_made_from_the_seed_and_not_stored(kit):
    (path,) = kit.glob("networks/tiny/*/weights.json")
    filters, bias = json.loads(path.read_text())["recipes"]
    assert {"order", "mask"} <= filters.keys() and "stored" in bias


def test_packing_leaves_a_folder_with_files_alone(kit):
    with pytest.raises(TensetError, match="is not an empty folder"):
        pack(kit, {}, {}, [1], 0, print)


def test_the_seed_gives_the_bits_that_it_gave_with_an_older_numpy():
    values = seeded_values([{"shape": [33, 31], "start": 0, "low": -0.3, "high": 0.7}], 5)
    assert digest_of(values) == "325ea3a7ff9b8169793b"


def test_a_recipe_transforms_weights_as_winograd_does(tmp_path):
    task = next(x for x in tasks_of(import_network(tiny_network(), "")) if len(x.variants) > 2)
    kernel = CompiledKernel(None, variant := task.variants["winograd4"], (None,) * 3)
    at = next(at for at, stage in enumerate(variant.inputs) if stage.recipe)
    stage, arrays = task.graph.inputs[at], Arrays(tmp_path)
    values = np.random.default_rng(0).random(stage.size, np.float32)
    recipe = {"offset": 0, "start": 0, "stop": stage.size} | preparation(kernel, at, stage, arrays)
    ((_, made),) = library_weights([recipe], values, arrays)
    np.testing.assert_allclose(made, kernel.prepare(at, values, stage).ravel(), atol=1e-6)


def test_every_cuda_configuration_is_within_a_gpus_limits(tmp_path):
    pack_cuda(tmp_path / "cuda", CASES)
    sources = [path.read_text() for path in (tmp_path / "cuda").iterdir()]
    assert len(set(sources)) == sum(len(case.configs) for case in CASES)
    assert all(source.count("__global__") == 1 for source in sources)

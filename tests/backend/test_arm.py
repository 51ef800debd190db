import json
import platform
import re
import shutil

import onnx
import pytest

from tenset.api.running import assembly_of
from tenset.learning.models.table import load_model, shipped_model_path
from tenset.program.machine import machine_of
from tenset.program.target import parse_target
from tenset.tuning.task_search import TaskSearch
from tests.models_for_tests import main_task, model_of

NEON = "llvm -mtriple=aarch64-linux-gnu -mattr=+neon"


def test_a_register_tile_fills_neons_registers_and_seldom_spills():
    task = main_task("float[96,256] x", "y = MatMul(x, w)", w=(256, 192))
    search = TaskSearch(
        0, task, machine_of(parse_target(NEON), 4), load_model(shipped_model_path()), 0
    )
    (program,) = search.favourites(1)
    blocks = re.split(
        r"\n\.LBB\w+:", assembly_of(task.variants[program.variant], program.steps, NEON)
    )
    loop = max(blocks, key=lambda block: block.count("fmla")).partition("\tb.")[0]
    assert 16 <= len(set(re.findall(r"fmla\s+(v\d+)\.4s", loop))) <= 28
    assert len(re.findall(r"\bst[rp]\s+q", loop)) < 0.05 * loop.count("fmla")


@pytest.mark.skipif(
    platform.machine() == "aarch64"
    or not all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-gcc"))),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)
def test_a_cross_linked_library_is_checked_under_qemu_and_no_time_is_kept(call_tenset, tmp_path):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)
        b = Conv<group=16, pads=[1,1,1,1], strides=[2,2]>(a, w2)
        c = Erf(b)
        d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        e = Flatten(d)
        f = Gemm<transB=1>(e, w3)
        g = Softmax(f)
        y = Log(g)"""
    weights = {"w1": (16, 8, 3, 3), "b1": (16,), "w2": (16, 1, 3, 3), "w3": (10, 256)}
    onnx.save(model_of("float[1,8,16,16] x", body, **weights), tmp_path / "net.onnx")
    flags = "--target", NEON, "--n-trials", 0, "--output", "arm.so", "--json"
    run = call_tenset("tune", "--network", "net.onnx", *flags, cwd=tmp_path)
    assert run.returncode == 0 and "the library, under QEMU" in run.stderr, run.stderr
    result = json.loads(run.stdout)
    assert result["max_relative_error"] < 1e-4 and result["latency_ms"] is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["arm.h", "arm.so", "net.onnx"]

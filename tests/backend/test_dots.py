"""Products of bytes, on each instruction set: bit for bit those of plain integer arithmetic."""

import platform
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from tenset.backend.export import export
from tenset.backend.kernel import compile_kernel
from tenset.backend.targets import (
    architecture_of,
    dots_of,
    missing_features,
    required_features,
    resolve_target,
    with_dot_products,
)
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.measure.devices.emulated import emulated_outputs
from tenset.measure.example import Example
from tenset.program.machine import machine_of
from tenset.search.space import Space
from tenset.tuning.imported import tasks_of
from tests.compiling import compiled, linked
from tests.one_node import model_of

X86, ARM = "llvm -mtriple=x86_64-linux-gnu -mcpu=", "llvm -mtriple=aarch64-linux-gnu -mcpu="
INSTRUCTIONS = {
    X86 + "cascadelake": r"vpdpbusd .*%zmm",
    X86 + "znver3 -mattr=+avxvnni": r"\{vex\} vpdpbusd .*%ymm",
    X86 + "skylake-avx512": r"vpmaddubsw .*%zmm",
    X86 + "haswell": r"vpmaddubsw .*%ymm",
    X86 + "x86-64": r"pmaddwd|pmul",
    ARM + "neoverse-n1": r"sdot(.|\n)*udot",
}
TARGETS = {text: with_dot_products(resolve_target(text)) for text in INSTRUCTIONS}
has_arm_tools = pytest.mark.skipif(
    platform.machine() == "aarch64"
    or not all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-gcc"))),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)


def extreme(shape, dtype, seed, limits=None):
    """Mostly the ends of the range, in runs: those saturate."""
    generator, info = np.random.default_rng(seed), np.iinfo(dtype)
    low, high = limits or (info.min, info.max)
    ends = generator.choice([low, high], np.prod(shape)).repeat(3)[: np.prod(shape)].reshape(shape)
    others = generator.integers(low, high, shape, endpoint=True)
    return np.where(generator.random(shape) < 0.8, ends, others).astype(dtype)


def plain_conv(x, w, groups):
    """Of a 3x3 kernel, with padding."""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    windows = windows.reshape(len(x), groups, -1, *windows.shape[2:])
    sums = np.einsum("ngchwij,gfcij->ngfhw", windows, w.reshape(groups, -1, *w.shape[1:]))
    return sums.reshape(len(x), len(w), *x.shape[2:])


WEIGHTS = {
    "full": extreme((70, 37), np.int8, 0),
    "short": extreme((70, 37), np.int8, 1, (-64, 64)),
    "unsigned": extreme((70, 37), np.uint8, 2),
    "filters": extreme((20, 8, 3, 3), np.int8, 3),
    "taps": extreme((8, 1, 3, 3), np.uint8, 4),
    "grey": extreme((20, 1, 3, 3), np.uint8, 10),
    "zeros": extreme((37,), np.uint8, 5),
    "zero": np.uint8(201),
}
PRODUCTS = """
    y0 = MatMulInteger(a, full, zero)
    y1 = MatMulInteger(a, short)
    y2 = MatMulInteger(a, unsigned, zero, zeros)
    y3 = MatMulInteger(q, k)
    y4 = ConvInteger<pads=[1,1,1,1]>(x, filters, zero)
    y5 = ConvInteger<pads=[1,1,1,1], group=8>(x, taps, zero, zero)
    y6 = ConvInteger<pads=[1,1,1,1]>(g, grey, zero, zero)
"""


def products(rows="13"):
    inputs = f"uint8[{rows},70] a, int8[2,{rows},8] q, int8[2,8,19] k, uint8[1,8,{rows},5] x"
    inputs += f", uint8[1,1,5,{rows}] g"
    model = model_of(inputs, PRODUCTS, **WEIGHTS)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in model.graph.node)
    return model


def case(rows=13):
    shapes = (rows, 70), (2, rows, 8), (2, 8, 19), (1, 8, rows, 5), (1, 1, 5, rows)
    inputs = [*map(extreme, shapes, (np.uint8, np.int8, np.int8, np.uint8, np.uint8), range(6, 11))]
    a, q, k, x, g = (each.astype(np.int64) for each in inputs)
    w = {name: each.astype(np.int64) for name, each in WEIGHTS.items()}
    return inputs, [
        (a - 201) @ w["full"],
        a @ w["short"],
        (a - 201) @ (w["unsigned"] - w["zeros"]),
        q @ k,
        plain_conv(x - 201, w["filters"], 1),
        plain_conv(x - 201, w["taps"] - 201, 8),
        plain_conv(g - 201, w["grey"] - 201, 1),
    ]


def assert_exact(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs.astype(np.int32), strict=True)


def network_for(target, rows="13"):
    return import_network(products(rows), "test", dots=dots_of(target))


def test_the_weights_would_saturate_sixteen_bits():
    (a, *_), _ = case()
    pairs = (a[:, :, None].astype(int) * WEIGHTS["full"]).reshape(13, 35, 2, 37).sum(2)
    assert pairs.max() > 2**15 and pairs.min() < -(2**15)


@pytest.mark.parametrize("text", TARGETS)
def test_each_form_is_exact_in_the_interpreter_and_where_this_cpu_runs_it(text):
    network, (inputs, expected) = network_for(TARGETS[text]), case()
    assert_exact(interpret(network, inputs), expected)
    is_here = not missing_features(TARGETS[text])  # or else the same form, with no instruction
    assert_exact(compiled(network, TARGETS[text] if is_here else 4)(inputs), expected)


def test_an_open_product_is_exact_at_its_edges():
    target = next(each for each in TARGETS.values() if not missing_features(each))
    run = compiled(network_for(target, "n"), target, sample=case()[0])
    for rows in (1, 2, 13, 31):
        inputs, expected = case(rows)
        assert_exact(run(inputs), expected)


@has_arm_tools
def test_arms_instructions_are_exact_under_qemu(tmp_path):
    target, (inputs, expected) = TARGETS[ARM + "neoverse-n1"], case()
    export(linked(network_for(target), target), tmp_path / "arm.so")
    assert_exact(emulated_outputs(tmp_path / "arm.so", "aarch64", inputs, 1), expected)


@pytest.mark.parametrize("text", TARGETS)
def test_a_target_gets_its_instruction(text, tmp_path):
    target, listing = TARGETS[text], ""
    is_native = architecture_of(target) == platform.machine()
    tool = "objdump" if is_native else f"{architecture_of(target)}-linux-gnu-objdump"
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    for task in tasks_of(network_for(target)):
        if task.name.startswith("int8 matmul 13x"):
            space = Space(task, machine_of(target, 1), 0)
            kernel = compile_kernel(*task.paired(space.sample().program), target).kernel
            (tmp_path / "kernel.o").write_bytes(kernel.object_code)
            listing += subprocess.check_output([tool, "-d", tmp_path / "kernel.o"], text=True)
    assert re.search(INSTRUCTIONS[text], listing)


def test_only_weights_that_can_saturate_take_the_longer_form():
    tasks = tasks_of(network_for(TARGETS[X86 + "haswell"]))
    forms = [re.findall(r"dot_\w+", str(task.graph)) for task in tasks if "matmul" in task.name]
    assert forms[:2] == [["dot_folded"], ["dot_short"]]


def test_only_a_quantized_network_asks_for_vnni():
    plain = resolve_target(X86 + "cascadelake")
    assert "avx512vnni" not in required_features(plain)
    assert "avx512vnni" in required_features(with_dot_products(plain))


def test_a_trials_random_inputs_do_not_saturate_its_bytes():
    constants = {"w": extreme((256, 32), np.int8, 0), "s": np.float32(0.1), "z": np.uint8(128)}
    body = "y = QLinearMatMul(a, s, z, w, s, wz, s, z)"
    model = model_of("uint8[64,256] a", body, wz=np.int8(0), **constants)
    (task,) = tasks_of(import_network(model, "test"))
    assert len(np.unique(Example(task.graph).expected)) > 20

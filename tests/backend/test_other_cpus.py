"""A library runs on every CPU that has its manifest's instruction sets, and says so on others."""

import platform
import shutil

import numpy as np
import pytest

from tenset.backend.executable import Call, Executable, Place
from tenset.backend.export import export
from tenset.backend.kernel import compile_kernel
from tenset.backend.targets import architecture_of, resolve_target
from tenset.errors import TensetError
from tenset.measure.devices.emulated import emulated_outputs
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.runtime.ports import Port

X = np.linspace(-1, 1, 4096, dtype="float32")
pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64"
    or not all(map(shutil.which, ("qemu-x86_64", "qemu-aarch64", "aarch64-linux-gnu-gcc"))),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_on(cpu, text):
        target, x = resolve_target(text), placeholder("x", X.shape)
        graph = ComputeGraph.of([x, compute("y", X.shape, x)], ["x", "y"])
        places = Place("input", 0), Place("output", 0), Place("arena", 0)
        call = Call("copy", compile_kernel(graph, [], target).kernel, places)
        ports = [(Port(name, X.shape, "float32"),) for name in "xy"]
        export(Executable(target, *ports, (call,), (), 0, 64), tmp_path / "model.so")
        monkeypatch.setenv("QEMU_CPU", cpu)
        return emulated_outputs(tmp_path / "model.so", architecture_of(target), [X], 1)[0]

    return run_on


@pytest.mark.parametrize(
    ("cpu", "target"),
    [
        ("Haswell", "llvm -mcpu=znver3"),
        ("cortex-a53", "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1 -mattr=+v8.8a"),
    ],
)
def test_another_makers_or_an_older_cpu_runs_it(run, cpu, target):
    np.testing.assert_array_equal(run(cpu, target), X)


def test_a_cpu_without_cssc_is_told_so(run):
    with pytest.raises(TensetError, match="this CPU lacks cssc, which"):
        run("neoverse-n1", "llvm -mtriple=aarch64-linux-gnu -mcpu=ampere1b")

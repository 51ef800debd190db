"""Numbers are checked on a GPU where there is one, and else on the CPU, through mock_cuda/."""

import random
import re
import shutil
import subprocess

import numpy as np
import pytest
from tvm import te

import tenset
from tenset.backend.cuda import nvcc
from tenset.backend.cuda.source import cuda_source
from tenset.errors import InstantiationError
from tenset.measure.example import TOLERANCE
from tenset.program.dtype import INT32
from tenset.program.expression import apply, cast
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.nest import loop_nest
from tenset.program.operations import MATH
from tenset.program.target import parse_target
from tenset.records.catalog import catalog_for
from tenset.records.folders import find_logs
from tenset.records.record import read_records
from tenset.search.gpu.estimate import estimate_of
from tenset.search.space import Space
from tests.gpu_runs import H100, SM_90, error_of, gpu_task
from tests.learning.features.test_gpu import ACROSS_THREADS, GRAPH, TILED


@pytest.fixture(scope="module")
def public_programs(public_gpu):
    """A list for each task."""
    logs = find_logs([public_gpu / "to_measure_programs"])
    catalog = catalog_for(logs)
    return [
        [(catalog.find(log, each.key).graph, each.steps) for each in read_records(log)]
        for log in logs
    ]


@pytest.mark.parametrize("steps", [TILED, ACROSS_THREADS, []])
def test_bound_programs_compute_their_graph(gpu, steps):
    assert error_of(GRAPH, steps) < TOLERANCE


def test_every_function_has_its_value(gpu):
    x = placeholder("x", (40,))

    def total(i):
        small = apply("abs", x(i)) * 0.5 + 0.25
        terms = [apply(name, small + 1.0 if name == "acosh" else small) for name in MATH]
        terms += [apply(name, x(i) * 9.0, small) for name in ("mod", "floordiv", "floormod", "min")]
        return sum(terms, apply("pick", i % 3, apply("pow", small, -1.5), -2.0, x((i - 7) % 40)))

    assert (
        error_of(ComputeGraph.of([x, compute("y", (40,), total)], ["x", "y"]), [["AN", 1, 0, 6]])
        < TOLERANCE
    )


def test_the_public_programs_lower(public_programs):
    for programs in public_programs:
        for graph, steps in random.Random(0).sample(programs, min(len(programs), 8)):
            assert cuda_source(graph, steps).count("__global__") == len(
                loop_nest(graph, steps).inside(None)
            )
        assert estimate_of(graph, steps, H100, 0).seconds > 0


def test_the_smaller_public_programs_compute_their_graph(gpu, public_programs):
    small = [each[0] for each in public_programs if each[0][0].flops < 3e7]
    assert len(small) >= 8
    for graph, steps in small:
        assert error_of(graph, steps) < TOLERANCE


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_a_sample(public_programs):
    for programs in public_programs[::10]:
        compiled = nvcc.compile_kernel(*programs[0], parse_target("cuda -arch=sm_80"))
        assert compiled.kernel.registers > 0


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_tile_moves_vectors_and_stays_in_registers(tmp_path):
    task = gpu_task("float[100,256] x", "y = MatMul(x, w)", w=(256, 64))
    choices = {"sketch": ("matrix", "tiles"), "tile_y": (7, 4, 1), "tile_x": (2, 8, 4), "parts": 1}
    program = task.paired(Space(task, H100, 0).sample(choices | {"threads": 128}).program)
    assert nvcc.compile_kernel(*program, SM_90).kernel.spilled_bytes == 0
    (tmp_path / "a.cu").write_text(cuda_source(*program))
    subprocess.run(["nvcc", "-ptx", "a.cu"], cwd=tmp_path, check=True)
    moves = re.findall(r"\b(?:ld|st)\.(?:global|local)\S*", (tmp_path / "a.ptx").read_text())
    assert moves and all(".global" in each and ".v4" in each for each in moves)
    assert not any(".nc" in each for each in moves)  # which would not stay ahead of the arithmetic


def test_a_float_that_no_integer_holds_becomes_the_lowest(gpu):
    x = placeholder("x", (4,))
    graph = ComputeGraph.of([x, compute("y", (4,), lambda i: cast(x(i), INT32))], ["x", "y"])
    assert error_of(graph, [], given=[np.float32([np.nan, 3e9, -np.inf, -2.7])]) == 0


@tenset.template
def staged(config):
    x = te.placeholder((1 << 16,), name="x")
    program = tenset.Program(
        tenset.register([x, te.compute(x.shape, lambda i: x[i] + 1, name="y")])
    )
    threads, each = config.define_knob("tile", [(64, 2), (2048, 1), (512, 32)]).val
    block, thread, _ = program.split("y", "i", [threads, each])
    program.bind("y", block, "blockIdx.x")
    program.bind("y", thread, "threadIdx.x")
    program.compute_at(program.cache_read("x", "shared", ["y"]), "y", thread)
    return program


def test_a_kernel_past_a_limit_is_an_instantiation_error_that_names_it(monkeypatch):
    monkeypatch.setenv("TENSET_LIBCUDA", "libm.so.6")  # which is no driver
    task = staged.task()
    with pytest.raises(InstantiationError, match="2,048 threads per block, and the limit is 1,024"):
        task.instantiate(1)
    with pytest.raises(InstantiationError, match=r"65,536 bytes of shared memory.* 49,152"):
        task.instantiate(2)
    with pytest.raises(tenset.TensetError, match="there is no GPU here"):
        task.instantiate(0)(np.zeros(1 << 16, np.float32))

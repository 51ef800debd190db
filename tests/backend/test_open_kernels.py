"""A program that was drawn at one size gives a kernel that is right at every other."""

import ctypes
import mmap
import random

import numpy as np
import onnx
import pytest

from tenset.backend.kernel import compile_open
from tenset.backend.targets import host_target
from tenset.errors import ProgramError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import Interpreter, Visit
from tenset.measure.jit import load_kernel
from tenset.measure.reference import relative_error
from tenset.program.evaluate import evaluate
from tenset.program.expression import apply, within
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.machine import machine_of
from tenset.program.open_graph import at_sizes
from tenset.program.operators.variants import variants_of
from tenset.program.size import Symbol, size_of, value_of
from tenset.program.task import DIRECT, Task
from tenset.search.space import Space

# Each has its inputs, its nodes, its weights' shapes, the names of its sizes, and their values:
# first those to draw at.
CASES = {
    "dense": (
        "float[b, m, 24] x, float[c, n, 40] r",
        "t = MatMul(x, w) u = Relu(t) y = Add(u, r)",
        {"w": (24, 40)},
        "bmcn",
        [(2, 19, 2, 19), (1, 1, 1, 1), (3, 37, 1, 37), (2, 5, 2, 1)],
    ),
    "attention": (
        "float[b, 2, m, 8] q, float[b, 2, n, 8] k, float[b, 2, n, 16] v, float[b, 1, 1, t] mask",
        "kt = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, kt) a = Add(s, mask) "
        "p = Softmax(a) y = MatMul(p, v)",
        {},
        "bmnt",
        [(1, 21, 70, 70), (2, 1, 1, 1), (1, 7, 131, 1), (3, 33, 16, 16), (1, 2, 0, 0)],
    ),
    "convolution": (
        "float[b, 8, h, w] x",
        "t = Conv<pads = [1, 1, 1, 1]>(x, a) u = Relu(t) "
        "y = Conv<pads = [1, 1, 1, 1], strides = [2, 2], group = 16>(u, d)",
        {"a": (16, 8, 3, 3), "d": (16, 1, 3, 3)},
        "bhw",
        [(1, 18, 21), (1, 1, 1), (2, 7, 3), (1, 2, 47), (1, 41, 5)],
    ),
    "rows": (
        "float[m, n] x, float[m, k] z",
        "c = Concat<axis = 1>(x, z) one = Constant<value_int = 1>() s = CumSum(c, one) "
        "axes = Constant<value_ints = [0]>() t = ReduceMax(s, axes) u = Sub(s, t) y = Softmax(u)",
        {},
        "mnk",
        [(9, 50, 20), (1, 1, 0), (3, 0, 17), (2, 300_001, 2)],
    ),
}


def fenced(array):
    """A copy that ends where a page begins that cannot be touched."""
    pages = -(-max(array.nbytes, 8) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(whole.ctypes.data + pages)
    assert not ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0)
    copy = whole[pages - (array.nbytes or 8) : pages]
    copy[: array.nbytes] = np.ravel(array).view(np.uint8)
    return copy


def visits_of(name):
    inputs, nodes, weights, letters, sizes = CASES[name]
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g ({inputs}) => (float[] y) {{ {nodes} }}'
    )
    generator = np.random.default_rng(0)
    for key, shape in weights.items():
        values = generator.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, key))
    network, visits = import_network(model, name), {}
    for own in (dict(zip(letters, each, strict=True)) for each in sizes):
        shapes = ([own.get(str(size), size) for size in port.shape] for port in network.inputs)
        arrays = [generator.standard_normal(shape, np.float32) for shape in shapes]
        for visit in Interpreter(network, arrays):
            visits.setdefault(visit.node.graph, []).append(visit)
    return visits


def run(version, visit):
    compiled, values = version.compiled, dict(enumerate(visit.sizes))
    arrays = [
        fenced(compiled.prepare(at, array, stage) if stage.is_weight else array)
        for at, (array, stage) in enumerate(zip(visit.inputs, visit.graph.inputs, strict=True))
    ]
    arrays.append(output := fenced(np.full_like(visit.result, np.nan)))
    arrays.append(fenced(np.full(value_of(compiled.kernel.scratch_bytes, values), 255, np.uint8)))
    arrays.append(np.array(visit.sizes, np.int64))
    assert not load_kernel(compiled.kernel)(*(array.ctypes.data for array in arrays))
    return output.view(visit.result.dtype).reshape(visit.result.shape)


def check_programs(name, seed, count):
    target, generator = host_target(), random.Random(seed)
    for graph, visits in visits_of(name).items():
        variants, example = variants_of(graph), visits[0].sizes
        for variant in generator.sample(sorted(variants), min(len(variants), count)) * count:
            task = Task(name, {DIRECT: at_sizes(variants[variant], example)})
            steps = Space(task, machine_of(target, 2), generator.random()).sample().program.steps
            is_general = generator.random() < 0.5
            try:
                version = compile_open(variants[variant], steps, target, 2, example, is_general)
            except ProgramError:  # it is wasteful, and must be right all the same
                version = compile_open(variants[variant], steps, target, 2, example, True)
            for visit in visits:
                if value_of(version.condition, dict(enumerate(visit.sizes))):
                    error = relative_error([run(version, visit)], [visit.result])
                    assert error < 2e-4, (str(variants[variant]), steps, visit.sizes)


@pytest.mark.parametrize("name", CASES)
def test_a_program_is_right_at_other_sizes_and_touches_nothing_past_its_tensors(name):
    check_programs(name, seed=0, count=2)


def test_the_tests_of_many_padded_rows_are_not_lost_in_a_vector():
    """With AVX-512, LLVM 22 once read rows 8 and 9 of this tile as padding."""
    length = 8 * size_of(Symbol(1, "n1", 1))
    shape = size_of(Symbol(0, "n0")), length, 128
    x, w = placeholder("x", shape), placeholder("w", (128, 128, 5), is_weight=True)
    pad = compute(
        "pad",
        (shape[0], length + 8, 128),
        lambda n, i, c: apply("if", within([i - 4], [length]), x(n, i - 4, c), 0),
    )
    y = compute(
        "y",
        (shape[0] * length, 128),
        lambda row, f, k, c: pad(row // length, row % length + k * 2, c) * w(f, c, k),
        over=(5, 128),
    )
    graph = ComputeGraph.of([x, w, pad, y], ["x", "w", "y"])
    fixed = at_sizes(graph, (1, 5))
    space = Space(Task("", {DIRECT: at_sizes(graph, (1, 64))}), machine_of(host_target(), 2), 0)
    choices = {"tile": (16, 16), "pad.place": "inline", "unroll": (0, 4), "row_block": 1}
    steps = space.sample(choices, is_near=True).program.steps
    arrays = [np.random.default_rng(0).random(each.shape, np.float32) for each in fixed.inputs]
    visit = Visit(None, (1, 5), fixed, arrays, evaluate(fixed, arrays))
    version = compile_open(graph, steps, host_target(), 2, (1, 64))
    assert relative_error([run(version, visit)], [visit.result]) < 1e-5

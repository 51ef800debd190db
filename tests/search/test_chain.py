"""Several products in one kernel: each has its register tile, and bands take rows through all."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from tvm import te, topi

from tenset.backend.storage import plan_buffers
from tenset.program.expression import apply, rewrite
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.machine import machine_of
from tenset.program.nest import loop_nest
from tenset.program.steps import Annotation
from tenset.program.target import parse_target
from tenset.program.task import Task
from tenset.search.bands import bands_of
from tenset.search.chain import chain_of
from tenset.search.space import Space
from tenset.tuning.task_search import features_of
from tests.backend.running import error_of
from tests.models_for_tests import main_task
from tests.search.chains import (
    attention,
    batched,
    convolutions,
    gated,
    matmul,
    perceptron,
    task_from,
)

MACHINES = AVX2, AVX512, SSE = [
    machine_of(parse_target(text), 2)
    for text in ("llvm -mcpu=core-avx2", "llvm -mcpu=skylake-avx512", "llvm")
]
CHAINS = {  # with the first letter of each link's kind
    "two products": (lambda: perceptron((37,), 19, 43, 29), "pp"),
    "three products": (lambda: perceptron((2, 23), 13, 31, 17, 19), "ppp"),
    "batched": (lambda: batched(3, 13, 17, 19, 23), "pp"),
    "gated": (lambda: gated(23, 17, 31), "ppp"),
    "3x3, 1x1": (lambda: convolutions(11, 7, 5, (3, 19), (1, 17)), "pp"),
    "depthwise, pointwise": (lambda: convolutions(13, 7, 19, (3, 0), (1, 17)), "pp"),
    "1x1, 3x3": (lambda: convolutions(23, 5, 3, (1, 17), (3, 19)), "prp"),
    "attention": (lambda: attention(3, 29, 37, 17), "prrrrp"),
}


def samples_of(task, machine, count, seed=0, **given):
    """Of the last variant, in which every operand lies as a tile needs it."""
    space, given["sketch"] = Space(task, machine, seed), (list(task.variants)[-1], "chain")
    return [space.sample(given) for _ in range(count)]


def statements_of(task, candidate):
    nest = loop_nest(task.variants[candidate.program.variant], candidate.program.steps)
    return [statement for statement in nest.statements if statement.value]


def sums_of_products(task, candidate):
    return [
        statement
        for statement in statements_of(task, candidate)
        if statement.stage.reducer == "sum" and len(statement.stage.loads) == 2
    ]


@pytest.mark.parametrize("case", CHAINS)
def test_each_product_has_a_register_tile(case):
    build, kinds = CHAINS[case]
    task = build()._tunable
    links = chain_of(list(task.variants.values())[-1]).links
    assert "".join(link.kind[0] for link in links) == kinds
    rows = []
    for candidate in samples_of(task, AVX2, 12):
        products = sums_of_products(task, candidate)
        assert len(products) == kinds.count("p")
        for product in products:
            *_, row, column = (loop for loop in product.loops if not loop.reduces)
            assert product.loops[0].reduces and column is product.loops[-1]
            assert (row.annotation, column.annotation) == (Annotation.UNROLL, Annotation.VECTORIZE)
            assert column.extent >= AVX2.lanes
            assert math.prod(product.shape) <= AVX2.registers * AVX2.lanes
        rows.append([product.shape[-2] for product in products])
    assert (np.max(rows, axis=0) > 1).all()


@pytest.mark.parametrize("case", CHAINS)
def test_earlier_products_run_inside_the_last_or_before_it(case):
    task = CHAINS[case][0]()._tunable
    machine = MACHINES[list(CHAINS).index(case) % len(MACHINES)]
    by_placing = {}
    for candidate in samples_of(task, machine, 24):
        *earlier, last = sums_of_products(task, candidate)
        jobs = last.outer_loops[0]
        is_inside = all(product.outer_loops[0] == jobs for product in earlier)
        if not is_inside or jobs.extent > 1:
            by_placing[is_inside] = candidate.program
    assert set(by_placing) == {False, True}
    assert all(error_of(task, program) < 1e-5 for program in by_placing.values())


@pytest.mark.parametrize(
    "build",
    [
        lambda: perceptron((1,), 19, 43, 29),
        lambda: perceptron((7,), 1, 17, 1),
        lambda: perceptron((7,), 9, 1, 17),
        lambda: attention(2, 1, 13, 9),
        lambda: attention(1, 5, 1, 9),
    ],
)
def test_any_size_may_be_one(build):
    task = build()._tunable
    for banded in (False, True):
        (candidate,) = samples_of(task, SSE, 1, banded=banded)
        assert error_of(task, candidate.program) < 1e-5


def test_a_band_takes_the_rows_that_a_window_needs():
    task = convolutions(32, 8, 8, (1, 16), (3, 16))._tunable
    bands = bands_of(chain_of(task.graph), axis=1, unit=1)
    assert list(bands[8].shapes.values()) == [(1, 8, 8, 16), (1, 10, 10, 16), (1, 10, 8, 16)]
    assert min(bands) == 4  # 2 rows would need 4, and double the first product's work


def test_a_product_that_every_band_needs_whole_runs_first():
    x, y, first, second = (te.placeholder((32, 32)) for _ in range(4))
    task = task_from([x, y], [first, second], matmul(matmul(x, first), matmul(y, second)))._tunable
    (candidate,) = samples_of(task, AVX2, 1, banded=True, band=8)
    *earlier, last = sums_of_products(task, candidate)
    is_inside = {
        product.stage.producers[0]: product.outer_loops[0] == last.outer_loops[0]
        for product in earlier
    }
    assert [is_inside[stage.name] for stage in task.graph.inputs[:2]] == [True, False]
    assert error_of(task, candidate.program) < 1e-5


@pytest.mark.parametrize(
    "build", [lambda: perceptron((4096,), 64, 3072, 64), lambda: attention(2, 2048, 2048, 64)]
)
def test_bands_of_large_tensors_fit_on_the_stack(build):
    task = build()._tunable
    banded = [each for each in samples_of(task, AVX512, 30, banded=True) if each.choices["band"]]
    assert banded
    for candidate in banded:
        nest = loop_nest(task.variants[candidate.program.variant], candidate.program.steps)
        buffers = plan_buffers(nest)
        assert all(each.home != "heap" for each in buffers.values())
        assert buffers[chain_of(nest.graph).links[0].head.name].home == "stack"


def test_tiles_and_bands_follow_the_type():
    def widest(dtype):
        x, w = placeholder("x", (1024, 1024), dtype), placeholder("w", (1024, 1024), dtype)
        a = compute("a", x.shape, lambda i, j, k: apply("mul", x(i, k), w(k, j)), over=(1024,))
        b = compute("b", x.shape, lambda i, j, k: apply("mul", a(i, k), w(k, j)), over=(1024,))
        task = Task("", {"direct": ComputeGraph.of([x, w, a, b], ["x", "w", "b"])}, 1)
        choices = [each.choices for each in samples_of(task, AVX2, 200, banded=True)]
        return max(each["tile"][1] for each in choices), max(each["band"] for each in choices)

    assert widest("float32") == (64, 256) and widest("float64") == (32, 128)


def test_winograd_is_read_without_its_names():
    task = main_task("float[1,8,9,9] x", "y = Conv<pads=[1,1,1,1]>(x, w)", w=(16, 8, 3, 3))
    graph = task.variants["winograd2"]
    names = {stage.name: f"t{number}" for number, stage in enumerate(graph.stages)}

    def renamed(stage):
        body = stage.body and rewrite(stage.body, {}, lambda x: replace(x, tensor=names[x.tensor]))
        return replace(stage, name=names[stage.name], body=body)

    other = ComputeGraph(tuple(map(renamed, graph.stages)), tuple(map(names.get, graph.arguments)))
    assert [link.kind for link in chain_of(other).links] == ["transform", "product", "transform"]
    ours, theirs = (
        samples_of(Task("", {"direct": task.graph, "winograd2": each}, 1), AVX2, 20)
        for each in (graph, other)
    )
    assert ours == theirs and any(each.choices.get("band") for each in ours)


def test_a_norm_is_no_chain_although_its_sums_vectorize():
    x = te.placeholder((2, 6, 7, 16))
    scale, shift = te.placeholder((16,)), te.placeholder((16,))
    mean = topi.sum(x, (1, 2), keepdims=True) / 42
    centered = x - mean
    h, w = te.reduce_axis((0, 6)), te.reduce_axis((0, 7))
    squares = te.compute(
        (2, 1, 1, 16),
        lambda n, _, __, c: te.sum(centered[n, h, w, c] * centered[n, h, w, c], [h, w]),
    )
    task = task_from([x], [scale, shift], centered * topi.rsqrt(squares) * scale + shift)._tunable
    assert chain_of(task.graph) is None and list(task.variants) == ["direct"]


def random_chain(generator):
    def size():
        return generator.choice((1, 2, 3, 5, 8, 11, 16, 17, 23))

    def operand(*shape):
        tensor = te.placeholder(shape)
        generator.choice((inputs, weights)).append(tensor)
        return tensor

    def product(y):
        if y.ndim == 4 and generator.random() < 0.7:
            window, stride = generator.choice((1, 3)), generator.choice((1, 1, 2))
            filters = generator.choice((0, size()))
            convolve = topi.nn.conv2d_nhwc if filters else topi.nn.depthwise_conv2d_nhwc
            kernel = operand(window, window, y.shape[-1], filters or 1)
            return convolve(y, kernel, stride, window // 2, 1)
        if y.ndim == 3 and generator.random() < 0.5:
            return topi.nn.batch_matmul(y, operand(y.shape[0], size(), y.shape[-1]))
        return matmul(y, operand(y.shape[-1], size()))

    between = (
        lambda y: y,
        topi.tanh,
        topi.nn.softmax,
        lambda y: y + topi.sigmoid(operand(y.shape[-1])),
        lambda y: y - topi.max(y),
        lambda y: y + matmul(y, operand(y.shape[-1], y.shape[-1])),
        lambda y: topi.sum(y, -1, keepdims=True),
        lambda y: topi.flip(y, 0),
        topi.transpose,
    )
    inputs, weights = [te.placeholder([size() for _ in range(generator.randint(2, 4))])], []
    y = inputs[0]
    for _ in range(generator.randint(2, 3)):
        y = generator.choice(between)(product(y))
    return task_from(inputs, weights, y)._tunable


@pytest.mark.parametrize("seed", range(12))
def test_random_chains(seed):
    generator = random.Random(seed)
    task, machine = random_chain(generator), generator.choice(MACHINES)
    candidates = samples_of(task, machine, 6, seed, banded=seed % 4 > 0)
    assert np.isfinite(features_of(task, machine, [each.program for each in candidates])).all()
    for candidate in candidates:
        if size := candidate.choices.get("band"):
            chain = chain_of(task.variants[candidate.program.variant])
            shapes = {each.stage.name: each.shape for each in statements_of(task, candidate)}
            foreseen = [
                bands_of(chain, axis, 1).get(size)
                for axis in range(len(task.graph.output.shape) - 1)
            ]
            assert any(
                all(shapes[name] == shape for name, shape in list(band.shapes.items())[1:])
                for band in foreseen
                if band
            )
    assert error_of(task, candidates[0].program) < 5e-5

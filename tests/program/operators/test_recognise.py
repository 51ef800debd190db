import pytest

from tenset.frontend import zoo
from tenset.frontend.importer import import_network
from tenset.program.expression import apply
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.operators.recognise import describe, signature
from tenset.records.tenset_tasks import read_tenset_tasks
from tests.models_for_tests import main_task


def graph_of(*stages):
    return ComputeGraph.of(stages, [s.name for s in stages if not s.body] + [stages[-1].name])


def convolution(stride=1, filters_first=False):
    x = placeholder("x", (1, 8 * stride + 2, 8 * stride + 2, 4))
    w = placeholder("w", (6, 4, 3, 3) if filters_first else (3, 3, 4, 6), is_weight=True)

    def element(n, i, j, f, r, s, c):
        pixel = x(n, i * stride + r, j * stride + s, c)
        return w(f, c, r, s) * pixel if filters_first else pixel * w(r, s, c, f)

    return x, w, compute("y", (1, 8, 8, 6), element, over=(3, 3, 4))


def test_a_name_has_the_window_the_shape_and_the_epilogue():
    x, w, y = convolution(stride=2)
    other = placeholder("other", y.shape)
    out = compute("out", y.shape, lambda *i: apply("max", y(*i) + other(*i), 0.0))
    assert describe(graph_of(x, w, other, y, out)) == "conv 3x3/2 18x18x4->6 +add +relu"
    assert signature(graph_of(x, w, other, y, out)) == signature(graph_of(x, w, y))


def test_a_signature_ignores_layout_but_not_stride():
    plain = signature(graph_of(*convolution()))
    assert plain == signature(graph_of(*convolution(filters_first=True)))
    assert plain != signature(graph_of(*convolution(stride=2)))


def test_a_pointwise_convolution_is_a_matmul():
    x, flat, w = placeholder("x", (1, 4, 4, 8)), placeholder("x", (16, 8)), placeholder("w", (8, 6))
    image = compute("y", (1, 4, 4, 6), lambda n, i, j, f, c: x(n, i, j, c) * w(c, f), over=(8,))
    matrix = compute("y", (16, 6), lambda i, f, c: flat(i, c) * w(c, f), over=(8,))
    assert describe(graph_of(x, w, image)) == "conv 1x1 4x4x8->6"
    assert describe(graph_of(flat, w, matrix)) == "matmul 16x8x6"
    assert signature(graph_of(x, w, image)) == signature(graph_of(flat, w, matrix))


@pytest.mark.parametrize(
    ("network", "name"),
    [
        ("resnet_18", "max pool 3x3/2 112x112x64"),
        ("mobilenet_v2", "depthwise 3x3/2 112x112x96 +bias +clip"),
        ("resnext_50", "grouped conv 3x3 14x14x512->512 +bias +relu"),
        ("dcgan", "transposed conv 32x32x128->3 +tanh"),
    ],
)
def test_imported_tasks_match_tensets(public_cpu, network, name):
    (path,) = (public_cpu / "network_info").glob(f"(({network},*")
    theirs = [task.graph for task in read_tenset_tasks(path)]
    ours = [node.graph for node in import_network(zoo.build(network), network, joins=False).nodes]
    assert set(map(signature, theirs)) <= set(map(signature, ours))
    assert name in set(map(describe, theirs)) & set(map(describe, ours))


@pytest.mark.parametrize(
    ("last", "name"),
    [
        ("y = MatMul(p, v)", "attention 3 of 400x16x300"),
        ("y = Identity(p)", "matmul 3 of 400x16x300 +softmax"),
    ],
)
def test_a_softmax_of_a_product_is_named(last, name):
    inputs = "float[3,400,16] q, float[3,16,300] k, float[3,300,16] v"
    assert main_task(inputs, f"s = MatMul(q, k) p = Softmax(s) {last}").name == name

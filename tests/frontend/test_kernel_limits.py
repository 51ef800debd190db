"""However deep or wide a graph is, each kernel stays small, and their number grows with it."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import graphs
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.measure.reference import example_inputs, relative_error
from tenset.program.graph import inline
from tests.compiling import TARGETS, compiled


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (graphs.nested_functions, 1200),
        (graphs.shared_values, 60),
        (graphs.recurrence, 100),
        (graphs.many_inputs, 1100),
        (graphs.shuffles, 30),
        (graphs.shuffled_maps, 30),
        (graphs.stacked_norms, 100),
        (graphs.top_k, 150_000),
        (graphs.running_sum, 160_000),
    ],
)
def test_kernels_stay_small_and_right(import_checked, make, size):
    network = import_checked(make(size))
    assert len(network.nodes) <= max(size / 2, 3) and len(network.nodes) < 150
    for graph in {node.graph for node in network.nodes}:
        maps = {stage.name: stage for stage in graph.stages if not stage.reduce_axes}
        assert len(graph.stages) <= 130 and graph.main_stage.iterations <= 400_000
        assert all(len(str(inline(s.body, maps))) < 20_000 for s in graph.stages if s.body)
    inputs = example_inputs(network.inputs, None, 0)
    outputs = compiled(network, max(TARGETS))(inputs)
    assert relative_error(outputs, interpret(network, inputs)) < 1e-4


@pytest.mark.parametrize(
    ("calls", "depth", "cause"), [(2, 45, "1,000,000 nodes"), (1, 2000, "nested")]
)
def test_functions_that_multiply_or_nest_are_refused_at_once(calls, depth, cause):
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = [
        f"{head} f{n} (t0) => (t{calls}) {{ "
        + " ".join(f"t{c + 1} = local.f{n + 1}(t{c})" for c in range(calls))
        + "}"
        for n in range(depth)
    ]
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18, "local": 1]> '
        f"g (float[2] x) => (y) {{ y = local.f0(x) }} {' '.join(functions)} "
        f"{head} f{depth} (a) => (b) {{ b = Neg(a) }}"
    )
    with pytest.raises(TensetError, match=cause):
        import_network(model, "m.onnx")


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.tuples(*[st.integers(1, 40)] * 3), st.integers(0, 2), st.booleans(), st.randoms())
def test_top_k_is_a_stable_sort(parse_onnx, shape, axis, largest, random):
    count = random.randint(1, shape[axis])
    node = f"v, y = TopK<axis={axis}, largest={int(largest)}>(x, k)"
    text = f"(int64{list(shape)} x) => (y) {{ {node} }}"
    network = import_network(parse_onnx(text, k=np.array([count])), "m.onnx")
    x = np.random.default_rng(count).integers(0, 9, shape) + 2**60
    expected = np.argsort(-x if largest else x, axis, kind="stable").take(range(count), axis)
    np.testing.assert_array_equal(compiled(network, max(TARGETS), count)([x])[0], expected)

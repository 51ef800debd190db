import numpy as np
import pytest

from tenset.frontend.importer import import_network
from tests.one_node import assert_agrees, model_of

LAYERS = """
a = MatMul(x, wq)
q = Add(a, bq)
k = MatMul(x, wk)
b = MatMul(x, wv)
v = Add(b, bv)
"""
WEIGHTS = {"wq": (12, 16), "wk": (12, 8), "wv": (12, 8), "bq": (16,), "bv": (8,)}
ATTENTION = "y = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v)"


def columns(network):
    stages = (stage for node in network.nodes for stage in node.graph.stages)
    return [stage.shape[-1] for stage in stages if stage.name == "dense"]


def test_queries_keys_and_values_are_one_product():
    model = model_of("float[b,n,12] x", LAYERS + ATTENTION, **WEIGHTS)
    network = assert_agrees(model, {"b": 1, "n": 1}, {"b": 2, "n": 5})
    assert columns(network) == [32]
    assert sum(x.size for x in network.constants.values()) == 13 * 32
    assert columns(import_network(model, "test", joins=False)) == [16, 8, 8]
    assert columns(import_network(model, "test", joins=False, merges_siblings=True)) == [32]


def test_a_first_sibling_without_a_bias_is_merged_too():
    lines = LAYERS.strip().splitlines()
    body = "\n".join([lines[2], *lines[:2], *lines[3:], ATTENTION])
    network = assert_agrees(model_of("float[b,n,12] x", body, **WEIGHTS), {"b": 2, "n": 5})
    assert columns(network) == [32]


def test_transposed_half_weights_are_merged_as_halves():
    generator = np.random.default_rng(0)
    weights = {name: generator.standard_normal((6, 12)).astype(np.float16) for name in "uw"}
    body = "a = Gemm<transB=1>(x, u)\nb = Gemm<transB=1>(x, w)\ny = Concat<axis=0>(a, b)"
    network = assert_agrees(model_of("float16[3,12] x", body, **weights), {}, limit=2e-3)
    assert columns(network) == [12]
    assert [x.nbytes for x in network.constants.values()] == [12 * 12 * 2]


@pytest.mark.parametrize("last", ["r = Relu(k)\ny = Concat<axis=0>(r, v)", "y = MatMul(k, wn)"])
def test_a_sibling_with_other_work_keeps_its_kernel(last):
    body = LAYERS + last + "\nz = Concat<axis=1>(q, v, y)" * ("wn" in last)
    model = model_of("float[5,12] x", body, wn=(8, 8), **WEIGHTS)
    assert 8 in columns(assert_agrees(model, {}))

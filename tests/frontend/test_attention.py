"""The standard operators, which have translators at open sizes and are inlined at fixed ones."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.network import Append, all_actions
from tenset.program.operators.attention import attention_of
from tenset.program.size import is_open
from tests.one_node import assert_agrees, model_of

SIZES = [{"b": 1, "s": 1, "p": 0, "t": 1}, {"b": 3, "s": 1, "p": 4, "t": 5}]
SIZES += [{"b": 2, "s": 3, "p": 2, "t": 5}]
HEADS = "float[b,4,s,4] q, float[b,2,t,4] k, float[b,2,t,3] v"


@pytest.mark.parametrize("mode", range(4))
def test_the_caches_of_grouped_heads_grow_in_place(mode):
    model = model_of(
        "float[b,s,16] q, float[b,s,8] k, float[b,s,6] v, float[b,1,s,t] m,"
        "float[b,2,p,4] pk, float[b,2,p,3] pv",
        f"y, nk, nv, qk = Attention<q_num_heads=4, kv_num_heads=2, is_causal={int(mode != 2)},"
        f"softcap=2.0, qk_matmul_output_mode={mode}>(q, k, v, m, pk, pv)",
    )
    network = assert_agrees(model, *SIZES)
    assert sum(isinstance(action, Append) for action in all_actions(network.actions)) == 2


@pytest.mark.parametrize("mask", ["bool[s,t]", "bool[b,4,s,t]", "float[1,s,t]"])
def test_masks_broadcast(mask):
    model = model_of(f"{HEADS}, {mask} m", "y = Attention<scale=0.3>(q, k, v, m)")
    assert_agrees(model, *SIZES)


def test_a_query_that_sees_no_key_gives_zeros():
    model = model_of(f"{HEADS}, bool[s,t] m", "y = Attention(q, k, v, m)")
    assert_agrees(model, {"b": 1, "s": 2, "t": 3, "m": [[0, 0, 0], [0, 1, 1]]})
    network = import_network(model, "test")
    for queries, keys in (2, 0), (0, 3):
        shapes = (1, 4, queries, 4), (1, 2, keys, 4), (1, 2, keys, 3)
        inputs = [*(np.ones(each, "float32") for each in shapes), np.ones((queries, keys), bool)]
        np.testing.assert_array_equal(*interpret(network, inputs), np.zeros((1, 4, queries, 3)))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("poisoned", ["q", "k"])
@pytest.mark.parametrize(
    ("node", "more"),
    [
        ("(q, k, v, m)", {"m": np.array([[0, 0, 0], [1, 1, 0], [1, 1, 1]], bool)}),
        ("(q, k, v, m)", {"m": np.array([[-np.inf], [0], [1]], "float32").repeat(3, 1)}),
        ("<is_causal=1>(q, k, v)", {}),
        ("<is_causal=1>(q, k, v, m)", {"m": np.array([[[[0, 1, 1]]]], bool)}),
        ('<is_causal=1>(q, k, v, "", "", "", counts)', {"counts": np.array([2])}),
        ('(q, k, v, m, "", "", counts)', {"m": np.eye(3, 2, -1, bool), "counts": np.array([2])}),
    ],
)
def test_a_nan_comes_through_a_mask_unless_the_query_sees_no_key(node, more, poisoned, poison):
    """The first query or the last key has it. In most cases that query sees no key."""
    feed = {"q": np.ones((1, 4, 3, 4), "float32"), "k": np.ones((1, 2, 3, 4), "float32")}
    feed |= {"v": np.arange(18, dtype="float32").reshape(1, 2, 3, 3), **more}
    feed[poisoned][:, :, 0 if poisoned == "q" else -1, 0] = poison
    types = {"b": "bool", "f": "float", "i": "int64"}
    others = "".join(f", {types[x.dtype.kind]}{list(x.shape)} {name}" for name, x in more.items())
    model = model_of(HEADS + others, f"y = Attention{node}", opset=25)
    # The reference would count the queries by the mask's rows.
    whole = {"m": more["m"] | np.zeros((3, 1), bool)} if "causal" in node and "m" in more else {}
    with np.errstate(invalid="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feed | whole)
    (ours,) = interpret(import_network(model, "test"), [*feed.values()])
    np.testing.assert_allclose(ours, expected, rtol=1e-5)


@pytest.mark.parametrize("mask", ["bool[b,1,s,t]", "float[b,1,s,t]", "float[b,1,1,t]"])
def test_nothing_is_stored_for_each_pair_of_query_and_key(mask):
    model = model_of(f"{HEADS}, {mask} m", "y = Attention<is_causal=1>(q, k, v, m)")
    graphs = [node.graph for node in import_network(model, "test").nodes]
    open_axes = [sum(map(is_open, graph.output.shape)) for graph in graphs]
    assert max(open_axes) == 2 and any(map(attention_of, graphs))  # the batch, and the queries


@pytest.mark.parametrize(
    "attributes", ["", "<is_causal=1>", "<left_window_size=1, right_window_size=1>"]
)
def test_keys_may_be_padded(attributes):
    body = f'y = Attention{attributes}(q, k, v, "", "", "", counts)'
    model = model_of(f"{HEADS}, int64[b] counts", body, opset=25)
    assert_agrees(model, {"b": 2, "s": 1, "t": 4, "counts": [1, 4]}, {**SIZES[2], "counts": [5, 3]})


def test_even_the_heads_may_be_open():
    model = model_of("float[b,n,s,h] q, float[b,g,t,h] k", "y = Attention<is_causal=1>(q, k, k)")
    heads = [{"n": 1, "g": 1, "h": 1}, {"n": 3, "g": 3, "h": 5}, {"n": 6, "g": 2, "h": 4}]
    assert_agrees(model, *map(dict.__or__, SIZES, heads))


@pytest.mark.parametrize(
    ("shape", "attributes", "pairs"),
    [("b,s,16", "<num_heads=2>", 4), ("b,2,s,8", "<interleaved=1, rotary_embedding_dim=4>", 2)],
)
def test_rotary_embedding(shape, attributes, pairs):
    body = f"y = RotaryEmbedding{attributes}(x, cos, sin"
    tables = {"cos": (9, pairs), "sin": (9, pairs)}
    model = model_of(f"float[{shape}] x, int64[b,s] at", body + ", at)", **tables)
    assert_agrees(model, *SIZES, {"b": 2, "s": 3, "at": np.arange(6).reshape(2, 3)})
    inputs = f"float[{shape}] x, float[b,s,{pairs}] cos, float[b,s,{pairs}] sin"
    assert_agrees(model_of(inputs, body + ")"), *SIZES)


def test_rms_normalization_over_an_open_axis():
    assert_agrees(model_of("float[b,s,4] x", "y = RMSNormalization<axis=1>(x, w)", w=(4,)), *SIZES)

import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.network import Append, all_actions
from tenset.frontend.node_by_node import NodeByNode
from tenset.measure.reference import relative_error
from tests.compiling import TARGETS, compiled
from tests.one_node import assert_agrees, feed_of, model_of

SIZES = [{"b": 1, "s": 1, "p": 0, "t": 1}, {"b": 3, "s": 1, "p": 4, "t": 5}]
SIZES += [{"b": 2, "s": 3, "p": 2, "t": 5}]
NO_PAST = [{**sizes, "t": sizes["s"]} for sizes in SIZES]


def appends(network):
    return sum(isinstance(action, Append) for action in all_actions(network.actions))


def attention(inputs, arguments, attributes="", outputs="y", width=24):
    body = f"{outputs} = ms.Attention<num_heads=2{attributes}>(x, w, c{arguments})"
    return model_of(f"float[b,s,6] x{inputs}", body, w=(6, width), c=(width,))


@pytest.mark.parametrize("mask", ["b,t", "b,s,t", "b,1", "1,1"])
@pytest.mark.parametrize("attributes", ["", ", unidirectional=1, mask_filter_value=-3.0"])
def test_attention_takes_masks_of_flags(mask, attributes):
    assert_agrees(attention(f", int32[{mask}] m", ", m", attributes), *NO_PAST)


def test_attention_takes_the_ends_and_starts_of_keys():
    masks = [[4, 2], [4, 3, 1, 2], [9, 1], [3, 1, 0, 4, 8, 0, 4, 8]]
    runs = [{"b": 2, "s": 4, "m": mask} for mask in masks]
    assert_agrees(attention(", int32[n] m", ", m"), {"b": 1, "s": 1, "m": [1]}, *runs)


def test_attention_takes_a_bias_a_scale_and_wider_values():
    attributes = ", qkv_hidden_sizes=[4,4,10], scale=0.3"
    model = attention(", float[e,n,s,s] a", ', "", "", a', attributes, width=18)
    shapes = [(1, 1), (1, 2), (3, 1), (3, 2)]
    assert_agrees(model, *({"b": 3, "s": 5, "e": e, "n": n} for e, n in shapes))


def test_attentions_cache_grows_in_place():
    inputs = ", int32[b,t] m, float[2,b,2,p,4] past"
    model = attention(inputs, ", m, past", ", unidirectional=1", "y, present")
    assert appends(assert_agrees(model, *SIZES)) == 1
    assert_agrees(attention("", "", ", unidirectional=1", "y, present"), *SIZES)


def test_a_form_that_no_cpu_kernel_has_is_named():
    with pytest.raises(TensetError, match="attribute `do_rotary` is not supported"):
        import_network(attention("", "", ", do_rotary=1"), "test")


@pytest.mark.parametrize("attributes", ["", ", unidirectional=1, scale=0.7"])
def test_multi_head_attentions_caches_grow_in_place(attributes):
    model = model_of(
        "float[b,s,8] q, float[b,s,8] k, float[b,s,8] v, int32[b,t] m, float[1,2,s,t] a,"
        "float[b,2,p,4] pk, float[b,2,p,4] pv",
        f"y, nk, nv, qk = ms.MultiHeadAttention<num_heads=2{attributes}>(q, k, v, c, m, a, pk, pv)",
        c=(24,),
    )
    assert appends(assert_agrees(model, *SIZES)) == 2


@pytest.mark.parametrize(
    ("keys", "values", "outputs", "attributes"),
    [
        ("b,t,8", "b,t,6", "y, nk, nv", ""),
        ("b,t,8", "b,t,6", "y", ", unidirectional=1"),
        ("b,2,t,4", "b,2,t,4", "y, nk, nv", ""),
    ],
)
def test_multi_head_attention_attends_to_another_sequence(keys, values, outputs, attributes):
    model = model_of(
        f"float[b,s,8] q, float[{keys}] k, float[{values}] v",
        f"{outputs} = ms.MultiHeadAttention<num_heads=2{attributes}>(q, k, v, c)",
        c=(22 if values == "b,t,6" else 24,),
    )
    assert_agrees(model, *SIZES)


@pytest.mark.parametrize(
    ("inputs", "arguments"),
    [("float[b,s,2,3,4] q", 'q, "", ""'), ("float[b,s,8] q, float[b,t,2,2,4] k", 'q, k, ""')],
)
def test_multi_head_attention_unpacks_its_inputs(inputs, arguments):
    body = f"y = ms.MultiHeadAttention<num_heads=2>({arguments}, c)"
    assert_agrees(model_of(inputs, body, c=(24,)), *SIZES)


@pytest.mark.parametrize(
    ("shape", "attributes", "columns"),
    [
        ("b,s,16", "", 4),
        ("b,s,16", "<interleaved=1, num_heads=2, rotary_embedding_dim=4>", 2),
        ("b,2,s,8", "<num_heads=2, rotary_embedding_dim=4>", 4),
        ("b,2,s,8", "<interleaved=1>", 4),
    ],
)
@pytest.mark.parametrize("positions", ["b,s", "1"])
def test_rotary_embedding(shape, attributes, columns, positions):
    model = model_of(
        f"float[{shape}] x, int64[{positions}] at",
        f"y = ms.RotaryEmbedding{attributes}(x, at, cos, sin)",
        cos=(9, columns),
        sin=(9, columns),
    )
    at = [5] if positions == "1" else np.arange(6).reshape(2, 3)[::-1]
    assert_agrees(model, {"b": 2, "s": 0}, {"b": 1, "s": 1}, {"b": 2, "s": 3, "at": at})


def test_the_kernels_compile():
    model = model_of(
        "float[2,5,16] x, int32[2] ends, int64[2,5] at",
        """r = ms.RotaryEmbedding(x, at, cos, sin)
        i = ms.RotaryEmbedding<interleaved=1>(x, at, cos, sin)
        y = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(r, i, x, "", ends)""",
        cos=(9, 4),
        sin=(9, 4),
    )
    feed = feed_of(model, {"ends": [5, 2], "at": np.arange(10).reshape(2, 5) % 9})
    run = compiled(import_network(model, "test"), max(TARGETS))
    assert relative_error(run([*feed.values()]), NodeByNode(model)(feed)) < 1e-5

import numpy as np
import pytest

from tenset.frontend.importer import import_network
from tenset.frontend.interpret import Interpreter, Refused, interpret
from tenset.frontend.network import Append, all_actions
from tests.one_node import assert_agrees, feed_of, model_of

CACHES = "float[b,2,p,16] pk, float[b,2,p,16] pv, int32[b] lasts, int32 total"
SEPARATE = "float[b,s,64] q, float[b,s,32] k, float[b,s,32] v"


def step(length, past, lasts, total=None):
    total = total or max(lasts) + 1
    return {"b": len(lasts), "s": length, "p": past, "lasts": lasts, "total": total, "t": total}


STEPS = [
    step(1, 0, [0]),
    step(5, 0, [4, 4]),
    step(5, 0, [4, 1]),  # a padded prompt
    step(1, 5, [5, 5]),
    step(1, 5, [2, 5]),  # the step after a padded prompt
    step(3, 4, [6]),
    step(3, 9, [2, 2]),  # a cache of a fixed length
    step(1, 9, [3, 6]),
]


def grouped(attributes="", inputs=SEPARATE, arguments="q, k, v", more="", outputs="", pairs=8):
    return model_of(
        f"{inputs}, {CACHES}",
        f"y, nk, nv{outputs} = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>"
        f"({arguments}, pk, pv, lasts, total{more})",
        cos=(12, pairs),
        sin=(12, pairs),
        sinks=(4,),
    )


@pytest.mark.parametrize(
    "attributes",
    ["", ", local_window_size=2, softcap=1.5, scale=0.4", ", smooth_softmax=1", ", causal=0"],
)
def test_prompts_and_steps_of_any_lengths(attributes):
    assert_agrees(grouped(attributes), *STEPS)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_packed_heads_are_rotated(interleaved):
    attributes = f", do_rotary=1, rotary_interleaved={interleaved}"
    assert_agrees(grouped(attributes, "float[b,s,128] q", 'q, "", ""', ", cos, sin"), *STEPS)


def test_given_positions_a_bias_and_sinks():
    inputs = f"{SEPARATE}, int64[b,s] at, float[b,1,s,t] a"
    model = grouped(", do_rotary=1", inputs, more=", cos, sin, at, a, sinks")
    assert_agrees(model, *STEPS)


@pytest.mark.parametrize("mode", [1, 2])
def test_the_scores_are_an_output(mode):
    assert_agrees(grouped(f", qk_output={mode}", outputs=", qk"), *STEPS)


def test_there_need_be_no_past():
    model = model_of(
        f"{SEPARATE}, int32[b] lasts, int32 total",
        "y, nk, nv = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2>"
        '(q, k, v, "", "", lasts, total)',
    )
    assert_agrees(model, *STEPS[:3])


def test_a_layer_may_only_read_a_cache():
    inputs = "float[b,s,64] q, float[b,0,32] k, float[b,0,32] v"
    model = grouped(", do_rotary=1", inputs, more=", cos, sin")
    assert_agrees(model, step(3, 3, [2, 2]), step(1, 5, [4, 4]))


def test_a_plain_step_copies_no_cache():
    model = grouped()
    network = import_network(model, "test")
    assert sum(isinstance(action, Append) for action in all_actions(network.actions)) == 2
    feed = feed_of(model, step(1, 100, [100]))
    written = [visit.result.size for visit in Interpreter(network, [*feed.values()])]
    assert max(written) < np.size(feed["pk"])


@pytest.mark.parametrize("bad", [step(1, 3, [4], 4), step(1, 3, [-1], 4), step(1, 3, [6])])
def test_lengths_beyond_the_cache_are_refused(bad):
    model = grouped()
    with pytest.raises(Refused, match="`seqlens_k` does not fit"):
        interpret(import_network(model, "test"), [*feed_of(model, bad).values()])

import numpy as np
import pytest

from tenset.backend.family import Family
from tenset.backend.kernel import compile_kernel, compile_open
from tenset.backend.link_open import link_open
from tenset.errors import ProgramError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.node_by_node import NodeByNode
from tenset.measure.jit import run_in_process
from tenset.program.expression import Load, apply
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.machine import machine_of
from tenset.program.operators.attention import PRODUCT, attention_of, is_rising
from tenset.search.space import Space
from tenset.tuning.open_tasks import OpenTasks
from tests.compiling import TARGETS, linked
from tests.one_node import feed_of, model_of

WIDEST = TARGETS[max(TARGETS)]
LOWEST = np.finfo(np.float32).min
HEADS = "float[b,2,n,20] q, float[b,2,m,20] k, float[b,2,m,19] v"
SCORES = "t = Transpose<perm=[0,1,3,2]>(k)\ns = MatMul(q, t)\n"
CONSTANTS = {
    "c": np.float32(4.5),
    "zero": np.float32(0),
    "lowest": LOWEST,
    "last": np.int64([-1]),
    "one": np.int64(1),
    "start": np.int64(0),
    "axes": np.int64([0, 1]),
}
MASKED = model_of(
    f"{HEADS}, float[b,1,n,m] mask",
    SCORES + "d = Div(s, c)\na = Add(d, mask)\np = Softmax(a)\ny = MatMul(p, v)",
    c=CONSTANTS["c"],
)
FORMS = {
    "safe softmax": (
        f"{HEADS}, float[b,1,1,m] mask",
        """a = Mul(q, c)
        t = Transpose<perm=[0,1,3,2]>(k)
        u = Div(t, c)
        s = MatMul(a, u)
        m = Add(s, mask)
        p = Softmax(m)
        n = IsNaN(p)
        w = Where(n, zero, p)
        y = MatMul(w, v)""",
    ),
    "softmax spelled out": (
        HEADS,
        SCORES
        + """m = ReduceMax(s, last)
        d = Sub(s, m)
        e = Exp(d)
        l = ReduceSum(e, last)
        p = Div(e, l)
        o = MatMul(p, v)
        y = Relu(o)""",
    ),
    "causal by positions": (
        HEADS,
        SCORES
        + """z = Shape(s)
        n = Gather(z, two)
        m = Gather(z, three)
        i = Range(start, n, one)
        j = Range(start, m, one)
        r = Unsqueeze(i, last)
        seen = LessOrEqual(j, r)
        w = Where(seen, s, lowest)
        p = Softmax(w)
        y = MatMul(p, v)""",
    ),
    "einsum": (
        "float[b,2,n,20] q, float[b,2,m,20] k",
        """s = Einsum<equation="bhid,bhjd->bhij">(q, k)
        p = Softmax(s)
        y = Einsum<equation="bhij,bhjd->bhid">(p, k)""",
    ),
    "grouped, capped and causal": (
        "float[b,6,n,20] q, float[b,2,m,20] k, float[b,2,m,19] v, bool[n,m] mask",
        "y = Attention<is_causal=1, softcap=3.0>(q, k, v, mask)",
    ),
    "one head": (
        "float[n,20] q, float[m,20] k, float[m,19] v",
        "t = Transpose(k)\ns = MatMul(q, t)\np = Softmax(s)\ny = MatMul(p, v)",
    ),
}


def form(name):
    inputs, body = FORMS[name]
    constants = CONSTANTS | {"two": np.int64(2), "three": np.int64(3)}
    return model_of(inputs, body, **{k: x for k, x in constants.items() if k in body})


def attentions(network):
    return [node for node in network.nodes if attention_of(node.graph)]


def running(network, sample, target=WIDEST, **choices):
    """With each attention's presumed program, but for these choices."""
    families = {}
    for graph, (point, *_) in OpenTasks(network, [[*sample.values()]]).points.items():
        space, steps = Space(point.task, machine_of(target, 2), 0), ()
        for presumed in space.presumed():
            steps = space.sample({**presumed.choices, **choices}).program.steps
        version = compile_open(graph, steps, target, 2, point.sizes, is_general=True)
        families[graph] = Family("kernel", (version,))
    return run_in_process(link_open(network, families, target))


def assert_same(run, model, feed):
    (ours,), (theirs,) = run([*feed.values()]), NodeByNode(model)(feed)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_one_kernel_that_is_right_at_any_length(name):
    model, targets = form(name), [*TARGETS.values()]
    network, target = import_network(model, "test"), targets[len(name) % len(targets)]
    assert len(attentions(network)) == 1
    run = running(network, feed_of(model, {"b": 2, "n": 30, "m": 40}), target, rounds=4)
    for b, n, m in (1, 1, 1), (2, 1, 70), (1, 13, 16), (3, 37, 5), (1, 1100, 530):
        assert_same(run, model, feed_of(model, {"b": b, "n": n, "m": m}))


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_found_at_fixed_sizes(name):
    model = form(name)
    feed = feed_of(model, {"b": 1, "n": 7, "m": 21})
    network = import_network(model, "test", {key: x.shape for key, x in feed.items()})
    assert len(attentions(network)) == 1
    assert_same(lambda inputs: interpret(network, inputs), model, feed)


@pytest.mark.parametrize("seed", range(4))
def test_any_program_of_a_fixed_attention_is_right(seed):
    feed = feed_of(
        MASKED, {"b": 1 + seed % 2, "n": (1, 9, 50, 2)[seed], "m": (33, 2, 450, 16)[seed]}
    )
    network = import_network(MASKED, "test", {key: x.shape for key, x in feed.items()})
    assert_same(run_in_process(linked(network, WIDEST, seed)), MASKED, feed)


@pytest.mark.parametrize("queries", [1, 3])
def test_a_few_queries_read_the_keys_where_they_lie(queries):
    inputs, body = (x.replace("20", "32").replace("19", "48") for x in FORMS["safe softmax"])
    model = model_of(inputs, body, c=CONSTANTS["c"], zero=CONSTANTS["zero"])
    run = running(import_network(model, "test"), feed_of(model, {"b": 1, "n": queries, "m": 40}))
    for n, m in (1, 1), (queries, 16), (7, 401):
        feed = feed_of(model, {"b": 2, "n": n, "m": m})
        feed["mask"][1] = -np.inf
        assert_same(run, model, feed)


def test_a_causal_mask_is_never_stored():
    model = form("causal by positions")
    network = import_network(model, "test")
    sizes = {node.graph.output.name: len(node.graph.output.axes) for node in network.nodes}
    assert sorted(sizes.values()) == [1, 4]


@pytest.fixture(scope="module")
def masked():
    sample = feed_of(MASKED, {"b": 1, "n": 50, "m": 50})
    return running(import_network(MASKED, "test"), sample)


def causal(hidden, length=450):
    feed = feed_of(MASKED, {"b": 1, "n": length, "m": length})
    feed["mask"][:] = np.triu(np.full((length, length), hidden, np.float32), 1)
    return feed


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST, -1e4, -30])
def test_skipping_hidden_keys_changes_nothing(masked, hidden):
    feed = causal(hidden)
    assert_same(masked, MASKED, feed)
    feed["mask"] = feed["mask"][:, :, ::-1, ::-1].copy()  # the first blocks are hidden
    assert_same(masked, MASKED, feed)


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST])
def test_a_query_that_sees_no_key_gets_what_the_file_says(masked, hidden):
    feed = causal(hidden)
    feed["mask"][0, 0, [0, 7, 449]] = hidden
    (ours,), rows = masked([*feed.values()]), feed["v"].mean(2, keepdims=True)
    expected = np.broadcast_to(rows if hidden == LOWEST else np.nan, (1, 2, 3, 19))
    np.testing.assert_allclose(ours[:, :, [0, 7, 449]], expected, atol=1e-5)
    assert np.isfinite(ours[:, :, 1:7]).all()


@pytest.mark.parametrize("name", ["k", "v", "mask"])
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_what_is_not_finite_behind_a_mask_still_reaches_the_result(masked, name, odd):
    feed = causal(-1e4)
    feed[name][0, 0, *((3, 440) if name == "mask" else (440, 3))] = odd
    network = import_network(MASKED, "test")
    (ours,), (expected,) = masked([*feed.values()]), interpret(network, [*feed.values()])
    assert not np.isfinite(expected[0, 0, :8]).all()
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=2e-5)


def test_a_score_that_outweighs_its_mask_is_not_skipped(masked):
    feed = causal(-1e4)
    feed["k"][0, 0, 440] = feed["q"][0, 0, 2] * 1e4
    (ours,) = masked([*feed.values()])
    np.testing.assert_allclose(ours[0, 0, 2], feed["v"][0, 0, 440], atol=1e-5)


def test_no_keys_give_zeros(masked):
    (ours,) = masked([*feed_of(MASKED, {"b": 1, "n": 3, "m": 0}).values()])
    assert ours.shape == (1, 2, 3, 19) and not ours.any()


def test_a_safe_softmax_gives_zeros_for_a_row_of_nan():
    model = form("safe softmax")
    feed = feed_of(model, {"b": 2, "n": 9, "m": 40})
    run = running(import_network(model, "test"), feed)
    feed["mask"][0], feed["q"][1, 0, 4, 0], feed["v"][0, 1, 3, 5] = -np.inf, np.nan, np.inf
    (ours,) = run([*feed.values()])
    assert not ours[0, 0].any() and not ours[1, 0, 4].any() and ours[1, 0, 3].all()
    assert np.isnan(ours[0, 1]).all(0).tolist() == [channel == 5 for channel in range(19)]


def test_weights_that_are_an_output_too_keep_their_kernel():
    model = model_of(HEADS, SCORES + "p = Softmax(s)\ny = MatMul(p, v)")
    model.graph.output.add().name = "p"
    assert not attentions(import_network(model, "test"))


def test_the_pragma_is_refused_on_any_other_graph():
    x = placeholder("x", (4, 4))
    graph = ComputeGraph.of([x, compute("y", (4, 4), lambda i, j: x(i, j) + 1)], ["x", "y"])
    with pytest.raises(ProgramError, match="attention alone"):
        compile_kernel(graph, [("PR", 1, 0, "running_softmax$64")], WIDEST)


def test_keys_are_skipped_only_where_a_bound_of_the_product_bounds_the_score():
    mask = Load("mask", ())
    rising = [PRODUCT * 2 + mask, apply("tanh", PRODUCT / 3) - mask, mask + PRODUCT + PRODUCT]
    others = [PRODUCT * -2, PRODUCT * mask, mask - PRODUCT, 1 / PRODUCT, apply("abs", PRODUCT)]
    others.append(apply("select", apply("lt", PRODUCT, 0), mask, PRODUCT))
    assert all(map(is_rising, rising)) and not any(map(is_rising, others))

"""The second chance lets right networks pass, and no wrong ones."""

from dataclasses import replace

import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.source import ModelSource
from tenset.frontend.translate import TRANSLATORS
from tenset.measure.check import Check
from tenset.measure.mismatch import check_import
from tests.models_for_tests import model_of, with_constants

UNSTABLE = "m = MatMul(x, w) big = Mul(m, a) wave = Sin(big) y = Abs(wave)"
RANDOM = "m = MatMul(x, w) r = RandomNormalLike(m) s = Add(m, r) y = Abs(s)"
IN_A_BRANCH = f"""t = ReduceMax<keepdims=0>(x) is = Less(t, a)
y = If(is) <then_branch = p () => (float[] z) {{ {UNSTABLE.replace("y =", "z =")} }},
            else_branch = q () => (float[] v) {{ v = MatMul(x, w) }}>"""


def network_of(body):
    return with_constants(model_of("float[n, 999] x", body, w=(999, 16)), a=np.float32(1e7))


def checked(body, imported=None):
    check = Check(ModelSource("m", lambda: network_of(body)), 1, print)
    check.use({"x": np.random.default_rng(0).standard_normal((32, 999), np.float32)})
    return check_import(check, import_network(network_of(imported or body), "m"))


@pytest.mark.parametrize(
    ("body", "excuse"),
    [(UNSTABLE, "Rounding grows"), (IN_A_BRANCH, "Rounding grows"), (RANDOM, "are random")],
)
def test_a_right_network_passes_and_a_wrong_node_is_named(body, excuse, monkeypatch):
    found = checked(body)
    assert excuse in found.excuse and found.error < 1e-5 and not found.fails
    monkeypatch.setitem(TRANSLATORS, "Abs", TRANSLATORS["Identity"])
    with pytest.raises(TensetError, match=r"first node that differs is '[yz]' \(Abs\)"):
        checked(body)


def test_random_numbers_of_another_distribution_are_refused(monkeypatch):
    def uniform(site):
        node = type(site.node)(op_type="RandomUniformLike", input=site.node.input)
        return TRANSLATORS["RandomUniformLike"](replace(site, node=node))

    monkeypatch.setitem(TRANSLATORS, "RandomNormalLike", uniform)
    with pytest.raises(TensetError, match=r"differs is 'r' \(RandomNormalLike\)"):
        checked(RANDOM)


def test_right_nodes_do_not_excuse_a_stable_network_that_is_wrong_as_a_whole():
    with pytest.raises(TensetError, match="the imported network at x=32,999 differs"):
        checked("m = MatMul(x, w) y = Abs(m)", imported="m = MatMul(x, w) y = Relu(m)")


def test_a_sigmoids_tail_is_held_to_what_onnx_runtime_can_tell():
    body = "d = Div(x, x) e = Constant<value_float=-17.0>() s = Mul(d, e) t = Tanh(x) u = Add(s, t)"
    found = checked(f"{body} y = Sigmoid(u)")
    assert not found.fails and found.reference == "ONNX Runtime"
    with pytest.raises(TensetError, match="differs"):
        checked(f"{body} y = Sigmoid(u)", imported=f"{body} y = Sigmoid(t)")

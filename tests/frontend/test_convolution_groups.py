"""Which convolutions share a task."""

import pytest

from tenset.frontend.importer import import_network
from tenset.program.operators.contraction import separable_products
from tenset.tuning.imported import tasks_of
from tests.models_for_tests import model_of

EXPAND = "a = Conv(x, expand) b = Relu(a) "
DEPTHWISE = "c = Conv<group=96, pads=[1,1,1,1]>(b, depthwise) d = Relu(c) "
BLOCK = EXPAND + DEPTHWISE + "y = Conv(d, project)"
WEIGHTS = {"expand": (96, 16, 1, 1), "depthwise": (96, 1, 3, 3), "project": (24, 96, 1, 1)}


def network_of(body, inputs="float[1,16,64,64] x", joins=True, **weights):
    weights = {name: shape for name, shape in (WEIGHTS | weights).items() if shape}
    return import_network(model_of(inputs, body, **weights), "test", joins=joins)


def names_of(*arguments, **named):
    tasks = tasks_of(network_of(*arguments, **named))
    return [task.name for task in tasks if separable_products(task.graph)]


def test_a_block_is_one_task_whose_name_has_all_three():
    assert names_of(BLOCK) == ["conv 1x1, depthwise 3x3, 1x1 16x64x64->96->24"]
    assert not names_of(BLOCK, joins=False)


def test_a_tensor_that_stays_in_the_cache_anyway_is_stored():
    assert not names_of(BLOCK, "float[1,16,32,32] x")


def test_an_open_size_may_be_large():
    nodes = network_of(BLOCK, "float[n,16,h,w] x").nodes
    assert [len(separable_products(node.graph)) for node in nodes] == [3, 0]


def test_a_pointwise_one_between_two_depthwise_ones_joins_the_first():
    body = BLOCK.replace("y =", "e =") + " f = Conv<group=96>(e, depthwise) y = Conv(f, last)"
    assert names_of(body, project=(96, 96, 1, 1), last=(8, 96, 1, 1)) == [
        "conv 1x1, depthwise 3x3, 1x1 16x64x64->96->96",
        "depthwise 3x3, 1x1 64x64x96->8",
    ]


@pytest.mark.parametrize(
    "change",
    [
        {
            "body": EXPAND
            + DEPTHWISE
            + "e = GlobalAveragePool(d) f = Mul(d, e) y = Conv(f, project)"
        },
        {"project": (512, 96, 1, 1)},
        {"project": (24, 96, 3, 3)},
        {"project": None, "inputs": "float[1,16,64,64] x, float[24,96,1,1] project"},
    ],
    ids=["a second reader", "many filters", "a window", "weights that are inputs"],
)
def test_what_follows_the_depthwise_one_may_stay_apart(change):
    assert names_of(**{"body": BLOCK} | change) == ["conv 1x1, depthwise 3x3 16x64x64->96 +relu"]


def test_a_tensor_that_is_added_later_is_stored():
    body = EXPAND + DEPTHWISE + "e = Conv(d, project) y = Add(e, b)"
    assert names_of(body, project=(96, 96, 1, 1)) == ["depthwise 3x3, 1x1 64x64x96->96 +add"]

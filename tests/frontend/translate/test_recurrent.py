"""RNN, GRU and LSTM against ONNX Runtime, at open lengths and at fixed ones."""

import numpy as np
import pytest

from tenset.frontend.importer import import_network
from tenset.frontend.interpret import Refused, interpret
from tenset.frontend.network import Loop

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = 'direction = "bidirectional"'


def layer(operator, settings="", has_lengths=False):
    """Its text and its weights."""
    count, gates, is_lstm = 1 + (BOTH in settings), 3 * GATES[operator], operator == "LSTM"
    weights = {"w": (count, gates, 2), "r": (count, gates, 3), "b": (count, 2 * gates)}
    weights |= {"p": (count, 9)} if is_lstm and has_lengths else {}
    text = f"""(float[t, n, 2] x, float[{count}, n, 3] h {", int32[n] lengths" * has_lengths})
        => (float[] y, float[] last {", float[] cell" * is_lstm}) {{
        y, last {", cell" * is_lstm} = {operator}<hidden_size = 3 {settings and ","} {settings}>(
            x, w, r, b, {"lengths" if has_lengths else '""'}, h {", h" * is_lstm}
            {", p" * ("p" in weights)}) }}"""
    return text, weights


def inputs(steps, batch, directions=1):
    random = np.random.default_rng(steps)
    shapes = (steps, batch, 2), (directions, batch, 3)
    return [random.standard_normal(shape, "float32") for shape in shapes]


@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize(
    ("operator", "settings"),
    [
        ("RNN", f'{BOTH}, clip = 0.7, activations = ["Relu", "Sigmoid"]'),
        ("GRU", f"{BOTH}, clip = 0.7"),
        ("GRU", 'direction = "reverse", linear_before_reset = 1'),
        ("LSTM", BOTH),
        ("LSTM", "clip = 0.6, input_forget = 1"),
    ],
)
def test_layers_take_any_length(agrees, operator, settings, has_lengths):
    text, weights = layer(operator, settings, has_lengths)
    cases = [
        [*inputs(steps, len(lengths), 1 + (BOTH in settings)), *[lengths] * has_lengths]
        for steps, lengths in ((3, [2, 3]), (1, [1]), (11, [4, 0, 9]))
    ]
    agrees(text, cases, **weights)


@pytest.mark.parametrize(
    "settings",
    [
        """activations = ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
        activation_alpha = [0.3, 0.2, 1.5], activation_beta = [0.4, 0.7]""",
        'activations = ["HardSigmoid", "Elu", "LeakyRelu"]',
        'activations = ["Softsign", "Softplus", "ThresholdedRelu"]',
        """activations = ["Affine", "ThresholdedRelu", "Relu"],
        activation_alpha = [0.3, 0.9], activation_beta = [0.1]""",
    ],
)
def test_activations_take_their_alphas_and_betas_in_order(agrees, settings):
    text, weights = layer("LSTM", settings)
    agrees(text, [inputs(3, 2)], **weights)


@pytest.mark.parametrize(
    ("operator", "settings", "kernels"),
    [("RNN", "", 1), ("GRU", "linear_before_reset = 1", 2), ("GRU", "", 3), ("LSTM", "", 3)],
)
def test_a_long_fixed_sequence_is_one_short_loop(parse_onnx, operator, settings, kernels):
    text, weights = layer(operator, settings)
    network = import_network(parse_onnx(text, **weights), "m", {"x": (5000, 2, 2)})
    (loop,) = (action for action in network.actions if isinstance(action, Loop))
    assert loop.count == 5000
    assert len(loop.body.actions) == kernels + 1  # and the row that it adds to the output


def test_halves_are_carried_in_float32(parse_onnx):
    text, shapes = layer("LSTM")
    random = np.random.default_rng(0)
    weights = {name: random.uniform(-1, 1, x).astype("float16") for name, x in shapes.items()}
    x = [each.astype("float16") for each in inputs(20, 2)]
    half = import_network(parse_onnx(text.replace("float[", "float16["), **weights), "m")
    wide = {name: each.astype("float32") for name, each in weights.items()}
    whole = import_network(parse_onnx(text, **wide), "m")
    for ours, theirs in zip(interpret(half, x), interpret(whole, x), strict=True):
        np.testing.assert_allclose(ours, theirs.astype("float16"), atol=1e-3, strict=True)


def test_steps_that_are_unrolled_share_their_weights(parse_onnx):
    text, weights = layer("GRU", f"{BOTH}, clip = 0.7")
    model = parse_onnx(text, **weights)
    network = import_network(model, "m", {"x": (4, 2, 2)})
    stored = sum(len(each.raw_data) for each in model.graph.initializer)
    assert network.is_fixed and sum(x.nbytes for x in network.constants.values()) <= stored


def test_one_step_needs_no_loop(parse_onnx):
    text, weights = layer("LSTM")
    network = import_network(parse_onnx(text.replace("[t,", "[1,"), **weights), "m")
    assert not any(isinstance(action, Loop) for action in network.actions)


def test_no_step_gives_an_empty_output_and_a_state_of_zeros(parse_onnx):
    text, weights = layer("GRU")
    for shapes in ({}, {"x": (0, 2, 2)}):
        y, last = interpret(import_network(parse_onnx(text, **weights), "m", shapes), inputs(0, 2))
        assert (y.shape, last.tolist()) == ((0, 1, 2, 3), [[[0] * 3] * 2])


def test_a_length_past_the_steps_is_refused(parse_onnx):
    text, weights = layer("GRU", has_lengths=True)
    network = import_network(parse_onnx(text, **weights), "m")
    with pytest.raises(Refused, match="more than the steps, from input 'lengths'"):
        interpret(network, [*inputs(3, 2), np.array([1, 4])])

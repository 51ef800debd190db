import numpy as np
import pytest

from tenset.frontend.importer import import_network
from tenset.frontend.interpret import Refused, interpret
from tests.one_node import assert_agrees, feed_of, model_of

SIZES = [{"b": 2, "s": 0}, {"b": 1, "s": 1}, {"b": 2, "s": 5}]
X, XZ = "float[b,s,6] x", "float[b,s,6] x, float[b,s,6] z"
IMAGE = "float[b,s,3,6] x"
CONSTANTS = {
    **dict.fromkeys("cde", (6,)),
    "w": (6, 6),
    "filters": (6, 3, 3, 3),
    "zero": np.int64(0),
    "pads": np.array([0, 1, 0, 0, 2, 1]),
}
CASES = [
    (X, "y = ms.Gelu(x)"),
    (X, "y = ms.BiasGelu(x, c)"),
    (X, "y = ms.FastGelu(x)"),
    (X, "y = ms.FastGelu(x, c)"),
    (X, "y = ms.QuickGelu(x)"),
    (X, "y = ms.QuickGelu<alpha=1.0>(x)"),
    (X, "y = ms.BiasSplitGelu(x, c)"),
    (XZ, "y = ms.BiasAdd(x, c, z)"),
    (f"{X}, float[b,1,6] z", "y = ms.BiasSoftmax<axis=2, is_inner_broadcast=1>(x, z)"),
    (X, "y = ms.FusedMatMul<transB=1, alpha=0.5>(x, w)"),
    (X, "y = ms.FusedMatMul<transB=1>(x, c)"),
    (XZ, "y = ms.FusedMatMul<transA=1>(x, z)"),
    (XZ, "y = ms.TransposeMatMul<transB=1>(x, z)"),
    (XZ, "y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, z)"),
    ("float[s,6] x", 'y = ms.FusedGemm<activation="Relu", transB=1>(x, w, c)'),
    ("float[s,6] x", 'y = ms.FusedGemm<activation="LeakyRelu", activation_alpha=0.3>(x, w)'),
    (X, 'y, "", "", t = ms.SkipLayerNormalization(x, x, c, d, e)'),
    (XZ, "y, mean, inverse = ms.SkipLayerNormalization<epsilon=0.1>(x, z, c)"),
    (f"{X}, float[s,6] z", "y = ms.SkipLayerNormalization(x, z, c, d)"),
    (f"{X}, float[1,s,6] z", 'y, "", "", t = ms.SkipSimplifiedLayerNormalization(x, z, c, d)'),
    (XZ, "y, mean, inverse = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, z, c)"),
    (X, "y, inverse = SimplifiedLayerNormalization<epsilon=0.1>(x, c)"),
    (IMAGE, "y = ms.GroupNorm<groups=2, activation=1>(x, c, d)"),
    ("float[b,6,s,3] x", "y = ms.GroupNorm<groups=3, activation=0, channels_last=0>(x, c, d)"),
    (f"{IMAGE}, float[b,6] z", "y, t = ms.SkipGroupNorm<groups=2, activation=1>(x, c, d, z, e)"),
    (IMAGE, "y = ms.SkipGroupNorm<groups=2, activation=0>(x, c, d, x)"),
    (X, "axis = Cast<to=6>(zero)\ny = ms.ExpandDims(x, axis)"),
    (X, "y = ms.Trilu<upper=0>(x)"),
    (X, "y = ms.Pad(x, pads)"),
    (X, "n = Size(x)\ny = ms.Range(zero, n)"),
    (f"{X}, int64[3,1] at", "t = Transpose(x)\ny = ms.GatherND(t, at)"),
]


@pytest.mark.parametrize(("inputs", "body"), CASES)
def test_an_operator_gives_the_references_result(inputs, body):
    assert_agrees(model_of(inputs, body, **CONSTANTS), *SIZES)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[b,3,s,4] x", 'y = ms.FusedConv<activation="Relu", pads=[1,1,1,1]>(x, filters, c)'),
        (
            "float[b,6,s,4] x",
            'y = ms.FusedConv<activation="Clip", activation_params=[-0.5, 1.0], group=2,'
            "pads=[1,1,1,1]>(x, filters, c, x)",
        ),
        ("float[b,s,4,3] x", "y = ms.NhwcConv<pads=[1,0,1,0], strides=[2,1]>(x, filters, c)"),
    ],
)
def test_convolutions(inputs, body):
    assert_agrees(model_of(inputs, body, **CONSTANTS), *SIZES[1:])


def embedding(inputs, arguments):
    return model_of(
        f"int32[b,s] ids{inputs}",
        f"y, counts, total = ms.EmbedLayerNormalization(ids, {arguments})",
        **CONSTANTS,
        words=(7, 6),
        places=(5, 6),
        kinds=(2, 6),
    )


@pytest.mark.parametrize(
    ("inputs", "arguments"),
    [
        (", int32[b,s] kind, int32[b,s] m", "kind, words, places, kinds, c, d, m"),
        (", int32[1,s] at", '"", words, places, "", c, d, "", at'),
    ],
)
def test_embeddings(inputs, arguments):
    last = {"b": 2, "s": 3, "ids": [[6, 0, 3], [2, 2, 5]]}
    assert_agrees(embedding(inputs, arguments), *SIZES, last)


def test_a_text_longer_than_the_table_of_positions_is_refused():
    model = embedding("", '"", words, places, "", c, d')
    with pytest.raises(Refused, match=r"'ids' has shape \[1, 6\].* 5 positions"):
        interpret(import_network(model, "test"), [*feed_of(model, {"b": 1, "s": 6}).values()])


def test_halves_stay_halves():
    generator = np.random.default_rng(0)
    shapes = {"words": (7, 6), "w": (6, 18), "wb": (18,), "c": (6,)}
    model = model_of(
        "int32[b,s] ids, float16[2,b,2,3,3] past",
        """e, counts = ms.EmbedLayerNormalization(ids, "", words, words, "", c, c, ids)
        a, present = ms.Attention<num_heads=2>(e, w, wb, "", past)
        g = ms.BiasGelu(a, c)
        r = SimplifiedLayerNormalization(g, c)
        y, "", inverse, t = ms.SkipLayerNormalization(r, e, c)""",
        **{name: generator.standard_normal(s).astype(np.float16) for name, s in shapes.items()},
    )
    network = assert_agrees(model, *SIZES[1:], limit=1e-3)
    assert [port.dtype for port in network.outputs] == ["float16", "float32", "float16"]

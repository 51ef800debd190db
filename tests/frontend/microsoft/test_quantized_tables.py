import numpy as np
import pytest
from onnx import helper

from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import Refused, interpret
from tests.compiling import TARGETS, compiled
from tests.one_node import model_of

IDS = [{"ids": np.zeros((2, 0))}, {"ids": [[3]]}, {"ids": [[0, -1, 4], [-5, 2, 2]]}]


def integers(dtype, *shape):
    low, high = {"int4": (-8, 8), "uint4": (0, 16), "int8": (-128, 128), "uint8": (0, 256)}[dtype]
    like = helper.tensor_dtype_to_np_dtype(getattr(helper.TensorProto, dtype.upper()))
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(like)


def gather(table, blocks, zero=None, attributes="", scale_type=np.float32):
    constants = {"table": table} | ({} if zero is None else {"zero": zero})
    return model_of(
        "int64[b,s] ids",
        f"y = ms.GatherBlockQuantized<block_size=16{attributes}>"
        f"(table, ids, scale{'' if zero is None else ', zero'})",
        scale=np.random.default_rng(0).standard_normal(blocks).astype(scale_type),
        **constants,
    )


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_rows_are_unpacked_from_bytes(assert_same_steps, bits, has_zeros):
    zero = integers("uint8", 5, -(-3 * bits // 8)) if has_zeros else None
    model = gather(integers("uint8", 5, 5 * bits), (5, 3), zero, f", bits={bits}")
    assert_same_steps(model, *IDS, limit=0)


@pytest.mark.parametrize(
    ("dtype", "has_zeros"), [("int4", 0), ("int4", 1), ("uint4", 0), ("uint4", 1)]
)
@pytest.mark.parametrize(
    ("shape", "blocks", "attributes"),
    [
        ((5, 37), (5, 3), ""),
        ((35, 3), (3, 3), ", quantize_axis=0"),
        ((2, 21), (2, 2), ", gather_axis=-1"),
        ((17, 5, 1), (2, 5, 1), ", gather_axis=1, quantize_axis=-3"),
    ],
)
def test_any_axes_of_4_bits(assert_same_steps, shape, blocks, attributes, dtype, has_zeros):
    zero = integers(dtype, *blocks) if has_zeros else None
    assert_same_steps(gather(integers(dtype, *shape), blocks, zero, attributes), *IDS, limit=0)


def test_scales_in_halves_give_halves(assert_same_steps):
    model = gather(integers("int4", 5, 32), (5, 2), scale_type=np.float16)
    assert_same_steps(model, *IDS, limit=0)


def test_a_table_stays_packed_in_the_library():
    model = gather(integers("int4", 50, 64), (50, 4), integers("int4", 50, 4))
    network = import_network(model, "test")
    assert sum(x.nbytes for x in network.constants.values()) == 50 * (32 + 4 * 4 + 2)
    ids = [np.array([[49, 0, -7]])]
    ours = compiled(network, max(TARGETS), 0, ids)(ids)
    np.testing.assert_array_equal(ours, interpret(network, ids))
    with pytest.raises(Refused, match="in input 'ids' is out of range; it must be from -50 to 49"):
        interpret(network, [np.array([[50]])])


@pytest.mark.parametrize(
    ("dtype", "blocks", "attributes", "most_bytes"),
    [
        ("int4", (50, 4), "axis=1, block_size=16", 50 * (32 + 4 * 4 + 2)),
        ("uint8", (4, 64), "axis=0, block_size=16", 64 * (50 + 4 * 4 + 4)),
        ("uint4", (50,), "axis=0", 50 * (32 + 4 + 1)),
    ],
)
def test_a_dequantized_table_stays_packed_too(
    assert_same_steps, dtype, blocks, attributes, most_bytes
):
    model = model_of(
        "int64[b,s] ids",
        f"floats = DequantizeLinear<{attributes}>(table, scale, zero)\ny = Gather(floats, ids)",
        table=integers(dtype, 50, 64),
        scale=blocks,
        zero=integers(dtype, *blocks),
    )
    network = assert_same_steps(model, *IDS, limit=0)
    assert sum(x.nbytes for x in network.constants.values()) <= most_bytes


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (gather(integers("int4", 5, 33), (5, 2)), r"scales are \[5, 2\], and its blocks \[5, 3\]"),
        (gather(integers("uint8", 5, 16), (5, 2), integers("uint8", 5, 2)), "zero points are"),
        (gather(integers("int4", 5, 16), (5, 1), integers("uint4", 5, 1)), "are uint4"),
        (gather(integers("uint8", 5, 16), (5, 2), None, ", bits=3"), "3 bits"),
    ],
)
def test_an_invalid_table_is_refused(model, message):
    with pytest.raises(TensetError, match=message):
        import_network(model, "test")


@pytest.mark.parametrize(("dtype", "has_kinds"), [("uint8", True), ("int8", False)])
def test_embeddings_stay_in_bytes(assert_same_steps, dtype, has_kinds):
    shapes = {"words": (70, 6), "places": (5, 6), "kinds": (2, 6), "gamma": (6,), "beta": (6,)}
    constants = {name: integers(dtype, *shape) for name, shape in shapes.items()}
    for at, name in enumerate(shapes):
        constants |= {
            f"s_{name}": np.float32(0.01 * (at + 1)),
            f"z_{name}": np.array(9 * at, dtype),
        }
    tables, scales, zeros = (
        ", ".join(kind + name if has_kinds or name != "kinds" else '""' for name in shapes)
        for kind in ("", "s_", "z_")
    )
    kind = "kind" if has_kinds else '""'
    model = model_of(
        "int32[b,s] ids, int32[b,s] kind, int32[b,s] m",
        f"y, counts = ms.QEmbedLayerNormalization(ids, {kind}, {tables}, m, {scales}, {zeros})",
        **constants,
    )
    last = {"b": 2, "s": 3, "ids": [[69, 0, 3], [2, 2, 5]], "m": [[1, 1, 1], [1, 0, 0]]}
    network = assert_same_steps(model, {"b": 1, "s": 1}, last)
    assert max(x.nbytes for x in network.constants.values()) == 70 * 6


@pytest.mark.parametrize("kind", [0, 1])
def test_weights_in_the_codes_of_bitsandbytes(assert_same_steps, kind):
    model = model_of(
        "float[b,s,15] x",
        f"y = ms.MatMulBnb4<K=15, N=7, block_size=16, quant_type={kind}>(x, w, peaks)",
        w=integers("uint8", 53),
        peaks=(7,),
    )
    assert_same_steps(model, {"b": 2, "s": 0}, {"b": 2, "s": 3}, limit=1e-6)


@pytest.mark.parametrize("groups", [np.arange(40) % 3, np.arange(40) // 16, np.arange(40) // 35])
def test_g_idx_may_give_each_block_any_rows(assert_same_steps, groups):
    model = model_of(
        "float[b,40] x",
        'y = ms.MatMulNBits<K=40, N=5, block_size=16>(x, w, scale, "", groups)',
        w=integers("uint8", 5, 3, 8),
        scale=(5, 3),
        groups=np.random.default_rng(0).permutation(groups).astype(np.int32),
    )
    assert_same_steps(model, {"b": 0}, {"b": 3})

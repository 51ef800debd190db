import ml_dtypes
import numpy as np
import pytest

from tenset.program.dtype import BOOL, FLOAT32, INT64, DType, UnsupportedTypeError
from tenset.program.expression import Load, Operation, apply, bitcast, cast, rewrite
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.operators.contraction import contraction_of
from tenset.records.graph_json import graph_from_json, graph_to_json
from tenset.runtime.ports import Port


def of(dtype):
    return Load(dtype, (), DType(dtype))


@pytest.mark.parametrize("dtype", DType)
def test_a_type_agrees_with_numpy_and_with_ports(dtype):
    assert np.dtype(str(dtype)).itemsize == dtype.itemsize == dtype.storage.itemsize
    assert Port("x", (), str(dtype)).storage == dtype.storage
    if dtype.is_float:
        known = ml_dtypes.finfo(str(dtype))
        assert (dtype.largest, dtype.precision) == (float(known.max), known.nmant + 1)
    elif dtype.is_integer:
        assert dtype.range == (np.iinfo(dtype.storage).min, np.iinfo(dtype.storage).max)


def test_bfloat16_rounds_as_ml_dtypes_does():
    tops = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    numbers = (tops | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    with np.errstate(all="ignore"):
        expected = numbers.astype(ml_dtypes.bfloat16).astype(np.float32)
    ours = DType.BFLOAT16.from_storage(DType.BFLOAT16.to_storage(numbers))
    np.testing.assert_array_equal(ours, expected, strict=True)


def test_an_unknown_type_is_named():
    with pytest.raises(UnsupportedTypeError, match="int4"):
        DType("int4")


@pytest.mark.parametrize(
    ("name", "operands", "cause"),
    [
        ("add", (of("float32"), of("int64")), "mixes float32 and int64"),
        ("select", (of("bool"), of("int8"), of("uint8")), "mixes int8 and uint8"),
        ("select", (of("int8"), 1.0, 2.0), "chooses by bool"),
        ("exp", (of("int32"),), "does not take int32"),
        ("bit_or", (of("float32"), 1), "does not take float32"),
        ("add", (of("float16"), 1), "does not take float16"),
        ("add", (of("float32"),), "1 operands"),
        ("lt", (of("uint8"), -1), "cannot hold -1"),
    ],
)
def test_the_table_is_enforced(name, operands, cause):
    with pytest.raises(TypeError, match=cause):
        apply(name, *operands)


def test_a_bitcast_keeps_the_width():
    with pytest.raises(TypeError, match="differ in width"):
        bitcast(of("int16"), FLOAT32)


def test_a_graph_from_a_file_may_mix_types():
    x, n = placeholder("x", (4,)), placeholder("n", (4,), INT64)
    y = compute("y", (4,), lambda i: Operation("lt", (x(i), n(i)), BOOL))
    graph = ComputeGraph.of([x, n, y], ["x", "n", "y"])
    assert graph_from_json(graph_to_json(graph)).digest == graph.digest
    assert rewrite(y.body, {}) == y.body


@pytest.mark.parametrize(("narrow", "wide"), [("bfloat16", "float32"), ("int8", "int32")])
def test_a_product_of_widened_loads_is_a_contraction(narrow, wide):
    a, b = placeholder("a", (4, 8), narrow), placeholder("b", (8, 2), narrow)
    c = compute(
        "c",
        (4, 2),
        lambda i, j, k: cast(a(i, k), DType(wide)) * cast(b(k, j), DType(wide)),
        over=(8,),
    )
    _, data, weight = contraction_of(c)
    assert (data.tensor, weight.tensor, weight.dtype, c.dtype) == ("a", "b", narrow, wide)
    graph = ComputeGraph.of([a, b, c], "abc")
    assert graph_from_json(graph_to_json(graph)) == graph

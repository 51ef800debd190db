import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.errors import TensetError
from tenset.measure.reference import example_inputs, open_reference, relative_error
from tenset.measure.timing import time_in_turns
from tenset.runtime.ports import Port
from tests.runtime import toy
from tests.runtime.toy import IDS, X

PORTS = (Port("ids", (4,), "int64"), Port("x", (4, 8), "float32"))
NAN, INF = math.nan, math.inf


def test_the_reference_runs_and_fails_in_one_quiet_line(tmp_path, capfd):
    reference = open_reference(toy.onnx_model(), 1, "toy")
    np.testing.assert_allclose(reference([IDS, X])[0], toy.expected(), rtol=1e-6)
    with pytest.raises(TensetError, match=r"^toy: ONNX Runtime cannot run it: [^\n]*$"):
        reference([IDS + 100, X])
    (tmp_path / "bad.onnx").write_text("hello")
    with pytest.raises(TensetError, match=r"^bad\.onnx: ONNX Runtime cannot load it"):
        open_reference(tmp_path / "bad.onnx", 1, "bad.onnx")
    assert tuple(capfd.readouterr()) == ("", "")


def test_random_inputs_are_seeded_and_in_range():
    ports = [Port("ids", (500,), "int32"), Port("mask", (50, 9), "int64")]
    ports += [Port("flag", (), "bool"), Port("x", (), "float32")]
    inputs = ids, mask, *_ = example_inputs(ports, None, 1, {"ids": 7})
    assert [(array.shape, array.dtype) for array in inputs] == [port[1:] for port in ports]
    assert set(ids) == set(range(7))
    assert 0.5 < mask.mean() < 1
    assert mask.any(axis=1).all()
    assert np.array_equal(ids, example_inputs(ports, None, 1, {"ids": 7})[0])
    assert not np.array_equal(ids, example_inputs(ports, None, 2, {"ids": 7})[0])


def test_inputs_load_as_people_save_them(tmp_path):
    np.savez(tmp_path / "named.npz", x=X.astype("float64"), ids=IDS.astype("int32"))
    np.savez_compressed(tmp_path / "ordered.npz", IDS, np.asfortranarray(X))
    np.save(tmp_path / "one.npy", X)
    for name in ("named.npz", "ordered.npz"):
        ids, x = example_inputs(PORTS, tmp_path / name, 0)
        np.testing.assert_array_equal(ids, IDS, strict=True)
        np.testing.assert_array_equal(x, X, strict=True)
    assert np.array_equal(*example_inputs(PORTS[1:], tmp_path / "one.npy", 0), X)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": IDS}, "'x' is missing"),
        ({"ids": IDS, "image": X}, "no input 'image'"),
        ({"ids": IDS, "x": X[0]}, r"shape \(8,\)"),
        ({"ids": IDS + 0.5, "x": X}, "float64, not int64"),
        ({"ids": np.array([{}] * 4), "x": X}, "not a file of plain arrays"),
    ],
)
def test_wrong_inputs_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "inputs.npz", **arrays)
    with pytest.raises(TensetError, match=f"inputs.npz: .*{message}"):
        example_inputs(PORTS, tmp_path / "inputs.npz", 0)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.data())
def test_a_damaged_file_is_refused_or_reads_the_same(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    np.savez_compressed(path, ids=IDS, x=X)
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    try:
        assert np.array_equal(example_inputs(PORTS, path, 0)[1], X)
    except TensetError as error:
        assert "damaged.npz" in str(error)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([[1, 9], [5]], [[1, 10], [5]], 0.1),
        ([[1000], [2]], [[1000], [1]], 1),
        ([[NAN, INF, 3]], [[NAN, INF, 2]], 0.5),
        ([[1], [NAN]], [[1], [1]], INF),
        ([[1]], [[NAN]], INF),
        ([[INF]], [[-INF]], INF),
        ([[1, 1]], [[1]], INF),
        ([[1]], [[1], [1]], INF),
        ([[0.5], []], [[0], []], 0.5),
        ([[True]], [[False]], 1),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error([*map(np.array, actual)], [*map(np.array, expected)]) == error


def test_rivals_take_turns_in_blocks_and_the_first_runs_are_dropped():
    order = []
    samples = time_in_turns([lambda: order.append("a"), lambda: order.append("b")], 0.5, runs=7)
    assert [len(times) for times in samples] == [7, 7]
    blocks = [name for name, before in zip(order, ["", *order], strict=False) if name != before]
    assert blocks == ["a", "b"] * 3
    assert order.count("a") >= 7 + 3


def test_example_inputs_may_be_arrays_or_lists():
    ports = [Port("x", (2,), "bfloat16"), Port("n", (1,), "uint8")]
    x, n = example_inputs(ports, {"arr_0": [1.0, -2.0], "n": [255]}, 0)
    assert x.tolist() == [0x3F80, 0xC000] and n.dtype == np.uint8
    for wrong, cause in (([256], "has type int64"), ([[1], []], "is not an array")):
        with pytest.raises(TensetError, match=f"^example_input: input 'n' {cause}"):
            example_inputs(ports, {"x": x, "n": wrong}, 0)

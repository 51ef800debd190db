import contextlib

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.onnx_file import read_model
from tenset.frontend.source import ModelSource
from tenset.frontend.stored_tensors import array_of, mapped_files

TEXT = """(float[1, 2, 5, 5] x) => (float[] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w) b = Transpose<perm = [0, 2, 3, 1]>(a) y = Softmax(b) }"""


@pytest.fixture
def split_model(parse_onnx, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(
        parse_onnx(TEXT, w=(4, 2, 3, 3)),
        path,
        save_as_external_data=True,
        location="m.data",
        size_threshold=0,
    )
    return path


def test_external_data_is_loaded(split_model, parse_onnx):
    (weight,) = read_model(split_model).graph.initializer
    assert weight.raw_data == parse_onnx(TEXT, w=(4, 2, 3, 3)).graph.initializer[0].raw_data


def test_links_into_one_folder_are_followed(split_model, tmp_path, import_checked):
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("m.onnx", "1f"), ("m.data", "2e")):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / name).rename(tmp_path / blob))
    import_checked(read_model(tmp_path / "snapshot" / "m.onnx"))


@pytest.mark.parametrize("kept", [None, 100])
def test_missing_or_short_external_data_is_named(split_model, kept):
    data = split_model.with_name("m.data")
    data.write_bytes(data.read_bytes()[:kept]) if kept else data.unlink()
    with pytest.raises(TensetError, match=r"m\.onnx: its external data cannot be read"):
        read_model(split_model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not an ONNX model"),
        (b"PK\x03\x04 a PyTorch checkpoint", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    ],
)
def test_other_files_are_named(tmp_path, content, message):
    path = tmp_path / "m.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(TensetError, match=f"m.onnx: .*{message}"):
        read_model(path)


def test_every_truncation_is_refused(parse_onnx, tmp_path):
    whole, path = parse_onnx(TEXT, w=(1, 2, 3, 3)).SerializeToString(), tmp_path / "m.onnx"
    for length in range(whole.rindex(b"B\x04\n\x00") + 6):  # up to the end of the opset's entry
        path.write_bytes(whole[:length])
        with pytest.raises(TensetError, match="cut short"):
            read_model(path)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(at=st.integers(0, 999), byte=st.integers(0, 255))
def test_a_damaged_file_is_imported_or_refused(parse_onnx, tmp_path_factory, at, byte):
    content = bytearray(parse_onnx(TEXT, w=(1, 2, 3, 3)).SerializeToString())
    content[at % len(content)] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(content)
    with contextlib.suppress(TensetError):
        assert import_network(read_model(path), "damaged.onnx").outputs


def test_hard_links_are_followed(split_model, tmp_path, import_checked):
    (tmp_path / "twin.data").hardlink_to(tmp_path / "m.data")
    import_checked(read_model(split_model))


def test_data_outside_the_models_folder_is_refused(split_model, tmp_path):
    (tmp_path / "inner").mkdir()
    moved = split_model.rename(tmp_path / "inner" / "m.onnx")
    (tmp_path / "inner" / "m.data").symlink_to(tmp_path / "m.data")
    with pytest.raises(TensetError, match="leads out of the model's folder"):
        read_model(moved)


def test_tensors_of_attributes_and_branches_are_found_behind_links(
    parse_onnx, import_checked, tmp_path
):
    model = parse_onnx(
        """(float[2] x) => (float[] y) {
        c = Constant<value = float[2] {1, 2}>() s = Add(x, c)
        y = If(yes) <then_branch = a () => (float[] p) <float[2] k = {3, 4}> { p = Mul(s, k) },
                     else_branch = b () => (float[] q) { q = Neg(s) }> }""",
        yes=np.True_,
    )
    constant, _, branches = model.graph.node
    for tensor in (constant.attribute[0].t, branches.attribute[0].g.initializer[0]):
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    options = {"location": "m.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    assert (tmp_path / "m.data").stat().st_size >= 16
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("m.onnx", "1f"), ("m.data", "2e")):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / name).rename(tmp_path / blob))
    import_checked(read_model(tmp_path / "snapshot" / "m.onnx"))


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights_load(parse_onnx, places):
    model, tensor = (
        parse_onnx("(float[2, 3] x) => (y) { y = Add(x, w) }"),
        onnx.numpy_helper.from_array,
    )
    values = tensor(np.float32([7, 8]), "w")
    model.graph.sparse_initializer.add(values=values, indices=tensor(np.array(places)), dims=[2, 3])
    (result,) = interpret(import_network(model, "m.onnx"), [np.ones((2, 3))])
    assert result.tolist() == [[1, 8, 1], [1, 1, 9]]


@pytest.mark.parametrize("place", ["raw", "int32_data", "external", "mapped", "mapped external"])
@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_weights_of_4_bits_load(parse_onnx, tmp_path, monkeypatch, place, dtype):
    if "mapped" in place:
        monkeypatch.setattr("tenset.frontend.stored_tensors.LARGE_BYTES", 100)
        monkeypatch.setattr("tenset.frontend.stored_tensors._MAPPED_BYTES", 100)
    numbers = np.random.default_rng(0).integers(0, 16, (3, 101)) - 8 * (dtype == "int4")
    model, path = parse_onnx("(float x) => (y) { y = Neg(x) }"), tmp_path / "m.onnx"
    tensor = onnx.numpy_helper.from_array(numbers.astype(dtype), "w")
    if place == "int32_data":
        tensor.int32_data.extend(tensor.raw_data)
        tensor.ClearField("raw_data")
    model.graph.initializer.append(tensor)
    onnx.save(model, path, save_as_external_data="external" in place, size_threshold=0)
    loaded = read_model(path)
    assert bool(mapped_files(loaded)) == ("mapped" in place)
    array = array_of(loaded.graph.initializer[0])
    assert array.dtype.name == dtype and array.astype(int).tolist() == numbers.tolist()


@pytest.mark.parametrize("is_split", [False, True])
def test_a_large_models_weights_are_mapped_and_a_change_is_noticed(
    parse_onnx, tmp_path, monkeypatch, is_split
):
    monkeypatch.setattr("tenset.frontend.stored_tensors.LARGE_BYTES", 1000)
    text, path = "(float[1, 200] x) => (y) { m = MatMul(x, w) y = Add(m, b) }", tmp_path / "m.onnx"
    onnx.save(parse_onnx(text, b=(100,), w=(200, 100)), path, save_as_external_data=is_split)
    source, x = ModelSource.of_file(path), np.ones((1, 200), np.float32)
    assert source.load().ByteSize() < 2000 and source.is_large
    whole = import_network(parse_onnx(text, b=(100,), w=(200, 100)), "m.onnx")
    mapped = import_network(source.load(), "m.onnx")
    np.testing.assert_allclose(interpret(mapped, [x]), interpret(whole, [x]), atol=1e-5)
    largest = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:5000])
    with pytest.raises(TensetError, match="has changed since it was read"):
        source.load()
    with pytest.raises(TensetError, match="cut short"):
        read_model(path)

import contextlib

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.errors import TensetError
from tenset.networks.importer import import_network
from tenset.networks.onnx_file import read_model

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
        assert import_network(read_model(path), "damaged.onnx").nodes

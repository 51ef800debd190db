"""`tenset.InferenceSession`, beside ONNX Runtime's."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import tenset
from tenset.api import library_cache
from tenset.backend.export import export
from tenset.frontend.importer import import_network
from tests.backend.test_export import DOCUMENTED_RESULT, last_number, snippets
from tests.runtime import toy
from tests.runtime.open_networks import assert_same, exported, model_of

TEXT = """
graph (float[batch, ?, 2] x, int32[batch] out, double scale)
    => (float[batch, ?, 2] y, bool[batch] is_big, double twice) <int32 one = {1}> {
  y = Relu(x)
  is_big = Greater(out, one)
  twice = Add(scale, scale)
}
"""
FEED = {
    "x": np.ones((2, 3, 2), "float32"),
    "out": np.array([1, 2], "int32"),
    "scale": np.array(2.0),
}


def pair_of(model, folder):
    library = exported(import_network(model, "model.onnx"), folder)
    return tenset.InferenceSession(library), onnxruntime.InferenceSession(model.SerializeToString())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model = model_of(TEXT)
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 0
    model.doc_string, model.graph.doc_string = 'é "漢" \\', "??/\n%s"
    onnx.helper.set_model_props(model, {"character": "a\nb\0c", "empty": ""})
    return pair_of(model, tmp_path_factory.mktemp("session"))


def described(session):
    ports = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    return (
        [[(port.name, port.type, port.shape) for port in each] for each in ports],
        {name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"},
        session.get_providers(),
        session.get_provider_options(),
        session.get_session_options().intra_op_num_threads,
    )


def test_it_describes_the_model_as_onnx_runtime_does(pair, tmp_path):
    pair[0].get_modelmeta().custom_metadata_map.clear()
    for ours, theirs in (pair, pair_of(model_of(TEXT), tmp_path)):
        assert described(ours) == described(theirs)


@pytest.mark.parametrize("names", [None, [], ["twice"], ("twice", "y", "twice")])
@pytest.mark.parametrize("changes", [{}, {"x": [[[1, -2]]], "out": [3]}])
def test_run_gives_what_onnx_runtime_does(pair, names, changes):
    assert_same(*(each.run(output_names=names, input_feed=FEED | changes) for each in pair))


@pytest.mark.parametrize("scale", [np.array([3.0]), [3], np.float64(3)])
def test_any_one_element_is_a_scalar(pair, scale):
    assert_same(pair[0].run(["twice"], FEED | {"scale": scale}), [np.array(6.0)])


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"x": FEED["x"]}, "input 'out' is missing"),
        (None, FEED | {"z": FEED["x"]}, "there is no input 'z'"),
        (None, FEED | {"x": np.ones((2, 3, 2))}, "float64, not float32"),
        (None, FEED | {"x": [[["a", "b"]]]}, "makes no float32 array"),
        (None, [FEED["x"]], "is not a dict"),
        (["z"], FEED, "there is no output 'z'; it has 'y'"),
        ("twice", FEED, "is one string"),
    ],
)
def test_what_onnx_runtime_refuses_is_refused(pair, names, feed, message):
    with pytest.raises(Exception, match=r"."):
        pair[1].run(names, feed)
    with pytest.raises(ValueError, match=message) as caught:
        pair[0].run(names, feed)
    assert isinstance(caught.value, tenset.TensetError)


@pytest.mark.parametrize("module", [tenset, onnxruntime])
def test_either_kind_of_options_sets_the_threads(tmp_path, module):
    export(toy.executable(counts_tasks=True), path := tmp_path / "model.so")
    options = module.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    with pytest.raises(AttributeError):
        options.intra_op_threads = 2
    options.add_session_config_entry("tenset.huge_pages", "1")
    with pytest.warns(UserWarning, match="no 'CUDAExecutionProvider'"):
        session = tenset.InferenceSession(path, options, [("CUDAExecutionProvider", {})])
    assert session.run(["tasks"], {"ids": toy.IDS, "x": toy.X}) == [1]
    with pytest.raises(tenset.TensetError, match="list is no sess_options"):
        tenset.InferenceSession(path, ["CPUExecutionProvider"])


def test_the_documented_python_runs(tmp_path):
    export(toy.executable(), tmp_path / "model.so")
    printed = last_number([sys.executable, "-c", snippets("python", "deploying")[0]], tmp_path)
    assert printed == pytest.approx(DOCUMENTED_RESULT, rel=1e-5)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def y_of(model):
    return tenset.InferenceSession(model).run(None, {"ids": toy.IDS, "x": toy.X})[0]


def test_an_onnx_file_is_compiled_and_nothing_is_left_beside_it(folder, monkeypatch):
    onnx.save(toy.onnx_model(), "model.onnx")
    np.testing.assert_allclose(y_of("model.onnx"), toy.expected(), rtol=1e-5)
    monkeypatch.delattr(library_cache, "_compile_apart")
    np.testing.assert_allclose(y_of((folder / "model.onnx").read_bytes()), toy.expected(), 1e-5)
    assert os.listdir() == ["model.onnx"]  # noqa: PTH208


def test_the_cache_follows_the_content_of_the_files(folder, monkeypatch):
    compiled = []

    def compile_quickly(model, library):
        table = onnx.numpy_helper.to_array(onnx.load(model).graph.initializer[0])
        compiled.append(int(np.array_equal(table, toy.table(1))))
        export(toy.executable(compiled[-1]), library)

    monkeypatch.setattr(library_cache, "_compile_apart", compile_quickly)
    external = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(toy.onnx_model(), "model.onnx", **external)
    with ThreadPoolExecutor(4) as threads:
        assert all(np.allclose(y, toy.expected()) for y in threads.map(y_of, ["model.onnx"] * 4))
    before = (folder / "data").stat()
    for seed in (1, 0):
        (folder / "data").write_bytes(toy.table(seed).tobytes())
        os.utime("data", ns=(before.st_atime_ns, before.st_mtime_ns))
        np.testing.assert_allclose(y_of("model.onnx"), toy.expected(seed=seed), rtol=1e-5)
    assert compiled == [0, 1]
    for file in folder.parent.glob("cache/tenset/libraries/*"):
        file.unlink()
        file.write_text("damaged")
    np.testing.assert_allclose(y_of("model.onnx"), toy.expected(), rtol=1e-5)
    library = library_cache.cached_library(folder / "model.onnx")
    library.with_name("new").write_bytes(library.read_bytes()[:-1] + b"!")
    library.with_name("new").replace(library)
    with pytest.raises(tenset.TensetError, match="is damaged; delete it") as caught:
        y_of("model.onnx")
    assert not isinstance(caught.value, ValueError)
    library.rename(draft := library.with_name(f".1.{library.name}"))
    y_of("model.onnx")
    assert not draft.exists()
    monkeypatch.setattr(library_cache, "_CPU_LINES", ())
    y_of("model.onnx")
    assert compiled == [0, 1, 0, 0, 0]


def test_what_cannot_be_compiled_or_kept_gets_one_line(folder, monkeypatch):
    for model, message in {
        "none.onnx": "none.onnx: cannot be read",
        "none.so": "none.so: cannot be read",
        "model.whl": "install it with pip",
        b"not a model": "the bytes are no ONNX model",
        "model.ort": "own format",
    }.items():
        with pytest.raises(tenset.TensetError, match=message):
            tenset.InferenceSession(model)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    with pytest.raises(tenset.TensetError, match="set XDG_CACHE_HOME to a writable folder"):
        tenset.InferenceSession(b"model")

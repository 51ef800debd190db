"""The examples, the cost and the file."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tenset.errors import TensetError
from tenset.frontend.onnx_runtime import open_session
from tenset.measure.reference import few_examples
from tests.models_for_tests import model_of, with_constants

DENSE = model_of("float[N,32] x", "a = MatMul(x, w) y = MatMul(a, v)", w=(32, 32), v=(32, 10))
EXAMPLES = list(np.random.default_rng(1).standard_normal((10, 50, 32), np.float32))


def answers(model, inputs):
    session = open_session(model, 1, is_optimized=False)
    return np.concatenate([session.run(None, {"x": x})[0] for x in inputs])


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_figures_are_those_of_the_saved_file(quantize, kind):
    cost = quantize(DENSE, kind, EXAMPLES)
    measured = EXAMPLES[4::5] if kind == "int8" else EXAMPLES
    ours, theirs = answers(Path(cost.file), measured), answers(DENSE, measured)
    (output,), norm = cost.outputs, np.linalg.norm
    assert output.error == pytest.approx(norm(ours - theirs) / norm(theirs), 1e-4)
    assert output.cosine == pytest.approx(np.vdot(ours, theirs) / norm(ours) / norm(theirs))
    assert output.top_class_agreement == np.mean(ours.argmax(1) == theirs.argmax(1))
    assert cost.measured_examples == output.examples == len(measured)


def test_examples_that_are_held_out_do_not_calibrate(quantize):
    examples = [x * (10 if at % 5 == 4 else 1) for at, x in enumerate(EXAMPLES)]
    cost = quantize(DENSE, examples=examples, progress=(lines := []).append)
    assert (cost.calibration_examples, cost.measured_on) == (8, "held-out")
    assert cost.outputs[0].error > 0.5 and "is LARGE" in str(lines[-1])


def test_the_layer_that_loses_most_comes_first_and_keeping_it_helps(quantize):
    body = "a = MatMul(x, w) b = Pow(a, five) c = MatMul(b, w) d = Tanh(c) y = MatMul(d, w)"
    model = with_constants(model_of("float[N,32] x", body, w=(32, 32)), five=np.float32(5))
    cost = quantize(model, examples=EXAMPLES)
    first, *others = cost.worst_layers
    assert first.name == "c" and all(each.error < first.error / 3 for each in others)
    kept = quantize(model, examples=EXAMPLES, keep_float="c")
    assert kept.outputs[0].error < cost.outputs[0].error / 2


def test_padding_does_not_count_and_hidden_states_have_no_class(quantize):
    model = model_of("float[1,T,32] x, int64[1,T] attention_mask", "y = MatMul(x, w)", w=(32, 32))
    mask = (np.arange(50) < 40)[None]
    examples = [{"x": x[None].copy(), "attention_mask": mask} for x in EXAMPLES]
    examples[4]["x"][~mask] = 100
    (output,) = quantize(model, examples=examples).outputs
    assert output.error < 0.03 and output.top_class_agreement is None


@pytest.mark.parametrize(
    ("kind", "count", "bases", "words"),
    [
        ("int8", 0, ("random", "random"), "calibrated on RANDOM numbers"),
        ("int8", 1, ("examples", "calibration"), "only example served both"),
        ("int8", 2, ("examples", "held-out"), "on 1 example that did not calibrate"),
        ("int4", 0, (None, "random"), "on 10 random inputs"),
    ],
)
def test_it_says_what_the_figures_rest_on(quantize, kind, count, bases, words):
    cost = quantize(DENSE, kind, EXAMPLES[:count], progress=(lines := []).append)
    assert (cost.calibrated_on, cost.measured_on) == bases
    assert any(words in str(line) for line in lines)


def test_a_folder_gives_its_examples_and_a_bad_one_is_named(quantize, folder):
    (samples := folder / "samples").mkdir()
    (samples / "labels.txt").touch()
    with pytest.raises(TensetError, match=r"samples: has no \.npz or \.npy file"):
        quantize(DENSE, examples=samples)
    for at in range(400):
        np.save(samples / f"{at:03}.npy", EXAMPLES[0][: 1 + at * 7 % 50])
    cost = quantize(DENSE, examples=samples)
    assert (cost.calibration_examples, cost.measured_examples) == (256, 64)
    few = few_examples(sorted(samples.glob("*.npy"))[3:])
    rows = [len(np.load(each)) for each in few]
    assert (len(few), few[0].name, min(rows), max(rows)) == (10, "003.npy", 1, 50)
    np.save(samples / "000.npy", np.zeros((2, 31)))
    with pytest.raises(TensetError, match=r"000\.npy: input 'x' has shape \(2, 31\)"):
        quantize(DENSE, examples=samples)


def test_only_a_file_that_tenset_wrote_is_replaced(quantize, folder):
    (folder / "out").mkdir()
    for examples in (EXAMPLES, EXAMPLES[:2]):
        assert quantize(DENSE, examples=examples, output="out/a.so").file == "out/model.int8.onnx"
    path = folder / "out/model.int8.onnx"
    with pytest.raises(TensetError, match="is quantized already"):
        quantize(path)
    edited = onnx.load(path)
    edited.graph.node[0].name = "mine"
    for content in (edited.SerializeToString(), DENSE.SerializeToString(), b"notes", b""):
        path.write_bytes(content)
        with pytest.raises(TensetError, match="exists, and is not as tenset wrote it"):
            quantize(DENSE, examples=EXAMPLES, output="out/a.so")
        assert path.read_bytes() == content
    with pytest.raises(TensetError, match="is where the quantized model goes"):
        quantize(DENSE, log_file="model.int8.onnx")


def test_a_continued_run_keeps_the_calibration_unless_something_changed(quantize):
    first = quantize(DENSE, examples=EXAMPLES, keep_float="a")
    assert quantize(DENSE, continue_tuning=True) == first
    assert quantize(DENSE, examples=EXAMPLES[:5], continue_tuning=True).calibration_examples == 4
    with pytest.raises(TensetError, match="must be calibrated again; give --example-input"):
        quantize(DENSE, keep_float="y", continue_tuning=True)
    assert quantize(DENSE, examples=EXAMPLES, keep_float="y", continue_tuning=True).layers == 1
    retrained = model_of(
        "float[N,32] x", "a = MatMul(x, w) y = MatMul(a, v)", v=(32, 10), w=(32, 32)
    )
    assert quantize(retrained, examples=EXAMPLES, continue_tuning=True).layers == 2


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_large_models_keep_their_weights_in_other_files(quantize, folder, monkeypatch, kind):
    monkeypatch.setattr("tenset.frontend.stored_tensors.LARGE_BYTES", 1000)
    monkeypatch.setattr("tenset.frontend.stored_tensors._MAPPED_BYTES", 100)
    model = model_of("int64[T] x", "a = Gather(w, x) y = MatMul(a, v)", w=(99, 32), v=(32, 32))
    onnx.save(model, "net.onnx", save_as_external_data=True, location="net.bin")
    whole = quantize("net.onnx", kind, np.arange(99))
    monkeypatch.setattr("tenset.tuning.quantizing.saved._MOST_INNER_BYTES", 1000)
    (data := folder / f"net.{kind}.onnx.data").write_text("mine")
    with pytest.raises(TensetError, match=r"onnx\.data: exists"):
        quantize("net.onnx", kind, np.arange(99))
    data.unlink()
    assert [quantize("net.onnx", kind, np.arange(99)) for _ in range(2)] == [whole] * 2
    ours, theirs = (answers(Path(x), [np.arange(99)]) for x in (whole.file, "net.onnx"))
    assert data.stat().st_size > 1000 and np.abs(ours - theirs).max() < 0.2 * np.abs(theirs).max()
    monkeypatch.setattr("tenset.tuning.quantizing.saved._MOST_INNER_BYTES", 1 << 30)
    assert quantize("net.onnx", kind, np.arange(99)) == whole and not data.exists()


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_nothing_is_logged_changed_or_left_behind(quantize, folder, monkeypatch, capfd, kind):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(logging.root, "handlers", [])
    before = DENSE.SerializeToString(), logging.root.level, logging.root.manager.disable
    quantize(DENSE, kind, EXAMPLES)
    assert capfd.readouterr() == ("", "") and not logging.root.handlers
    assert before == (DENSE.SerializeToString(), logging.root.level, logging.root.manager.disable)
    assert [path.name for path in folder.iterdir()] == [f"model.{kind}.onnx"]

import subprocess
import sys
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import tenset

X = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout, self.frozen = nn.Linear(8, 4), nn.Dropout(), nn.Dropout().eval()

    def forward(self, x, mask, scale=1):
        hidden = self.frozen(self.dropout(self.dense(x))) * mask[..., None] * scale
        return {"hidden": hidden, "rest": (hidden.sum(1), None, 3)}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, quick_runs):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def untuned(monkeypatch):
    """`compile` then returns the options that it would tune with."""
    monkeypatch.setattr("tenset.api.compile._tuned", lambda options, _: options)


def test_a_module_becomes_a_library_of_open_sizes_in_silence_and_keeps_its_modes(capfd):
    module, events = Encoder(), []
    example = {"scale": 2, "mask": torch.ones(1, 3), "x": X[None]}
    shape = {"x": "1..4,1..9,8"}
    tenset.compile(module, example, "m.so", input_shape=shape, n_trials=0, progress=events.append)
    assert capfd.readouterr() == ("", "")
    assert [part.training for part in module.modules()] == [True, True, True, False]
    assert str(events[-1]).startswith("m.so matches the module, within")
    library = tenset.load("m.so")
    assert [port.name for port in library.outputs] == ["hidden", "rest_0"]
    assert library.ranges["mask"] == ((1, 4), (1, 9))
    x, mask = torch.randn(4, 7, 8), torch.rand(4, 7)
    expected = module.eval()(x, mask, 2)["hidden"].detach()
    np.testing.assert_allclose(library(x.numpy(), mask.numpy())[0], expected, atol=1e-5)


def test_a_library_that_differs_from_the_module_is_removed(folder, untuned):
    (folder / "m.so").touch()
    library = Mock(inputs=[], return_value=np.zeros((3, 8), np.float32))
    with (
        patch("tenset.api.pytorch.load", return_value=library),
        pytest.raises(tenset.TensetError, match=r"m\.so: differs from the module by 1\.0e\+00"),
    ):
        tenset.compile(nn.ReLU(), X, output="m.so")
    assert not (folder / "m.so").exists()


def test_the_bounds_of_dynamic_shapes_reach_the_library(untuned):
    batch, length = Dim("batch", min=2, max=9), 3 * Dim("third", min=1, max=4)
    example = (torch.stack([X, X]).repeat(1, 2, 1), torch.ones(2, 6))
    shapes = {"mask": (batch, length), "x": {0: batch, 1: length}}
    options = tenset.compile(Encoder(), example, dynamic_shapes=shapes)
    assert options.input_shape["x"] == (range(2, 10), range(3, 13, 3), 8)
    assert options.log.name == "Encoder-B2-llvm.json"


def test_a_random_module_is_not_compared(untuned):
    events = []
    tenset.compile(Function(torch.rand_like), (X,), progress=events.append)
    assert "is random" in str(events[-1])


@pytest.mark.parametrize(
    ("module", "example", "options", "words"),
    [
        (nn.ReLU(), None, {}, "example_inputs must be a torch.Tensor"),
        (nn.ReLU(), "m.so", {}, "example_inputs must be a torch.Tensor"),
        (Encoder(), (X, X.numpy()), {}, "example_inputs must be a torch.Tensor"),
        (Encoder(), {"x": X}, {}, "missing a required argument: 'mask'"),
        (Encoder(), (X.T, X), {}, r"fails on example_inputs \(RuntimeError: mat1"),
        (Encoder(), (X, X), {"input_shape": "1..4,8"}, "keys among 'x', 'mask'"),
        (Encoder(), (X, X), {"dynamic_shapes": {"y": None}}, "'y' is not among 'x', 'mask'"),
        (nn.ReLU(), X, {"input_shape": "1..4"}, "has 2 axes in example_inputs"),
        (Function(len), X, {}, "returns no tensor"),
        (Function(torch.fft.fft), X, {}, "complex numbers"),
        (Function(lambda x: x if x.sum() > 0 else -x), X, {}, "cannot export it .*data-dependent"),
        (Function(lambda x: x * len(x)), X, {"dynamic_shapes": [{0: Dim("n")}]}, "'x' is 3;"),
        (
            Function(lambda x: x + 1 if x.shape[0] > 4 else -x),
            X,
            {"batch_size": "1..8"},
            r"axis 0 of 'x' is 0\.\.4, not 1\.\.8",
        ),
        (
            Function(lambda x: x + 1 if x.shape[0] == 5 else -x),
            X,
            {"batch_size": "1..8"},
            "export differs from the module .* at x=5,8",
        ),
    ],
)
def test_what_cannot_be_exported_gets_one_line(module, example, options, words, folder, capfd):
    with pytest.raises(tenset.TensetError, match=words) as raised:
        tenset.compile(module, example, "m.so", **options)
    assert "\n" not in str(raised.value) and capfd.readouterr() == ("", "")
    assert module.training and not list(folder.iterdir())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused():
    with pytest.raises(tenset.TensetError, match="takes no TorchScript"):
        tenset.compile(torch.jit.script(nn.ReLU()), X)


def test_a_missing_or_old_exporter_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(tenset.TensetError, match=r"needs onnxscript.*'tenset\[torch\]'"):
        tenset.compile(nn.ReLU(), X)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.4.1"))
    with pytest.raises(tenset.TensetError, match=r"not 2\.4\.1.*'tenset\[torch\]'"):
        tenset.compile(nn.ReLU(), X)


def test_another_network_leaves_pytorch_unimported():
    script = """
import sys, tenset, tenset.api.compile as api
api._tuned = lambda options, _: options
assert tenset.compile("dcgan", "m.so").output.name == "m.so"
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tenset.runtime
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.program.natives import NATIVES

_FENCE = 64  # bytes on each side of an output, which nothing may write


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def c_natives(tmp_path_factory):
    sources = sorted((Path(tenset.runtime.__file__).parent / "driver/natives").glob("*.c"))
    assert [source.stem for source in sources] == sorted(NATIVES)
    library = tmp_path_factory.mktemp("natives") / "natives.so"
    flags = ["-O1", "-Wall", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, *sources, "-lm", "-o", library], check=True)
    return ctypes.CDLL(str(library))


def _held_together(function, twin):
    """An algorithm that runs both, and hands on what the C gave."""

    def both(inputs, outputs, numbers, reals):
        fenced = [np.full(x.nbytes + 2 * _FENCE, 0xA5, np.uint8) for x in outputs]
        results = [f[_FENCE:-_FENCE].view(x.dtype) for f, x in zip(fenced, outputs, strict=True)]
        arrays = [*map(np.ascontiguousarray, inputs), *results]
        status = function(
            (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays)),
            (ctypes.c_int64 * len(numbers))(*numbers),
            (ctypes.c_double * len(reals))(*reals),
        )
        assert all((f[:_FENCE] == 0xA5).all() and (f[-_FENCE:] == 0xA5).all() for f in fenced)
        for output in outputs:
            output.reshape(-1).view(np.uint8)[...] = 0x5A
        assert bool(twin(inputs, outputs, numbers, reals)) == bool(status)
        for output, result in zip(outputs, results if not status else outputs, strict=True):
            output, result = output.reshape(-1), result.reshape(-1)
            is_written = output != np.full(output.itemsize, 0x5A, np.uint8).view(output.dtype)
            _assert_close(result[is_written], output[is_written])
            output[...] = result
        return status

    return both


@pytest.fixture
def natives_in_c(c_natives, monkeypatch):
    """Each call of a twin is held to the C, in all that the twin writes."""
    for name, twin in NATIVES.items():
        monkeypatch.setitem(NATIVES, name, _held_together(c_natives[f"tenset_{name}"], twin))


def _assert_close(ours, theirs):
    if theirs.dtype.kind != "f":
        return np.testing.assert_array_equal(ours, theirs, strict=True)
    scale = max(np.abs(theirs[np.isfinite(theirs)], dtype=float).max(initial=0), 0.1)
    np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4 * scale, strict=True)


@pytest.fixture
def run_onnx(parse_onnx, natives_in_c):
    """A function of arrays, from a model's text."""

    def imported(text, opset=18, **weights):
        network = import_network(parse_onnx(text, opset, **weights), "model.onnx")
        return lambda *arrays, seed=0: interpret(network, arrays, seed)

    return imported


@pytest.fixture
def agrees(parse_onnx, natives_in_c):
    """Holds a model to ONNX Runtime on each list of arrays: with the sizes that its text leaves
    open, and fixed at the first list's."""

    def check(text, cases, opset=18, **weights):
        model = parse_onnx(text, opset, **weights)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        opened = import_network(model, "model.onnx")
        for number, case in enumerate(cases):
            feeds = {
                p.name: np.asarray(x, p.dtype) for p, x in zip(opened.inputs, case, strict=True)
            }
            shapes = {name: x.shape for name, x in feeds.items()}
            fixed = [] if number else [import_network(model, "model.onnx", shapes)]
            for network in (opened, *fixed):
                results = interpret(network, [*feeds.values()])
                for ours, theirs in zip(results, session.run(None, feeds), strict=True):
                    _assert_close(ours, theirs)

    return check

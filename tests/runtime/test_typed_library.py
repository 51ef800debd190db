"""Networks of other types than float32, from the ONNX file to a call of the library."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
import tvm

import tenset
from tenset.program.dtype import DType
from tests.typed_models import typed_model


def test_a_library_takes_and_gives_halves_bytes_and_doubles(call_tenset, tmp_path):
    w = np.random.default_rng(0).integers(-4, 4, (32, 24)).astype(ml_dtypes.bfloat16)
    body = """y_ = MatMul(x, w) h = Cast<to = 10>(pixels) half_ = Neg(h)
    d = Cast<to = 11>(x) double_ = Sqrt(d)"""
    model = typed_model(DType.BFLOAT16, "T[2, 32] x, uint8[3] pixels", body, w=w)
    onnx.save(model, tmp_path / "m.onnx")
    x, pixels = np.arange(64).reshape(2, 32).astype(ml_dtypes.bfloat16), np.uint8([0, 128, 255])
    np.savez(tmp_path / "typed.npz", x=x, pixels=pixels)
    np.savez(tmp_path / "plain.npz", x=x.astype(float), pixels=pixels.tolist())
    flags = "--n-trials", 0, "--output", "m.so", "--example-input", "typed.npz"
    run = call_tenset("tune", "--network", "m.onnx", *flags, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    flags = "--against", "m.onnx", "--example-input", "plain.npz", "--json"
    run = call_tenset("bench", "m.so", *flags, cwd=tmp_path)
    assert run.returncode == 0 and json.loads(run.stdout)["max_relative_error"] == 0, run.stderr

    library = tenset.load(tmp_path / "m.so")
    assert [port.dtype for port in library.outputs] == ["bfloat16", "float16", "float64"]
    product = (x.astype("f4") @ w.astype("f4")).astype(x.dtype)
    expected = [product.view(np.uint16), -pixels.astype(np.float16), np.sqrt(x.astype(float))]
    for given in (x, x.view(np.uint16), np.asfortranarray(x)):
        for ours, theirs in zip(library(given, pixels), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    with pytest.raises(tenset.TensetError, match="float16, not bfloat16; pass its bits as uint16"):
        library(x.astype(np.float16), pixels)

    main = tvm.runtime.load_module(str(tmp_path / "m.so"))["main"]
    outputs = [tvm.runtime.empty(port.shape, port.dtype) for port in library.outputs]
    for given in (x, x.view(np.uint16)):
        main(tvm.runtime.tensor(given), tvm.runtime.tensor(pixels), *outputs)
        assert [each.numpy().tobytes() for each in outputs] == [e.tobytes() for e in expected]
    with pytest.raises(TypeError, match="argument 0 has another type"):
        main(tvm.runtime.tensor(x.astype(np.float16)), tvm.runtime.tensor(pixels), *outputs)

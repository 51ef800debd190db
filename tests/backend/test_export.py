import dataclasses
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm

import tenset
from tenset.backend.export import check_exportable, export
from tenset.backend.targets import missing_features, resolve_target
from tenset.runtime.ports import Port
from tests.runtime import toy
from tests.runtime.toy import IDS, X

pytestmark = pytest.mark.usefixtures("without_torch")
DOCS = Path(__file__).parents[2] / "docs"
DOCUMENTED_RESULT = toy.expected(np.arange(4), np.ones((4, 8), "float32"))[0, 0]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 host")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.so"
    export(toy.executable(), path)
    return path


@pytest.fixture(scope="module")
def module(path):
    return tvm.runtime.load_module(str(path))


def snippets(language, page="library"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)


def last_number(command, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return float(result.stdout.split()[-1])


@pytest.mark.parametrize("number", [0, 1])
def test_the_documented_python_runs(path, number):
    printed = last_number([sys.executable, "-c", snippets("python")[number]], path.parent)
    assert printed == pytest.approx(DOCUMENTED_RESULT, rel=1e-5)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_documented_cpp_runs(path):
    (path.parent / "app.cc").write_text(*snippets("cpp"))
    printed = last_number(["sh", "-ec", *snippets("sh")], path.parent)
    assert printed == pytest.approx(DOCUMENTED_RESULT, rel=1e-5)


def test_tvm_ffi_alone_runs_it_and_gets_its_errors(path):
    script = (
        "import numpy as np, tvm_ffi; main = tvm_ffi.load_module('./model.so')['main']\n"
        "y = np.empty((4, 8), 'f'); main(np.arange(4), np.ones((4, 8), 'f'), y)\n"
        "try: main()\nexcept TypeError: print(y[0, 0])"
    )
    printed = last_number([sys.executable, "-c", script], path.parent)
    assert printed == pytest.approx(DOCUMENTED_RESULT, rel=1e-5)


def test_tvm_reads_the_manifest_and_the_profile(module):
    manifest = json.loads(module["manifest"]())
    sample = json.loads((Path(__file__).parents[1] / "runtime" / "manifest_v1.json").read_text())
    assert manifest | {"tvm_ffi_version": ""} == sample | {"tvm_ffi_version": ""}
    y, seconds = np.empty_like(X), np.zeros(len(manifest["calls"]))
    module["profile"](IDS, X.copy(), y, seconds)
    np.testing.assert_allclose(y, toy.expected(), rtol=1e-6)
    assert seconds.min() > 0
    with pytest.raises(TypeError, match="argument 3 has another shape"):
        module["profile"](IDS, X.copy(), y, seconds[:1])


Y = np.empty_like(X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IDS, X), "expected 3 arguments"),
        ((IDS, 1.0, Y), r"argument 1 is not a tensor; expected input 'x' float32\[4, 8\]"),
        ((IDS, X, None), "argument 2 is not a tensor"),
        ((IDS.astype("int32"), X, Y), "argument 0 has another type"),
        ((IDS, X[:2], Y), "argument 1 has another shape"),
        ((IDS, X, Y.ravel()), "argument 2 has another shape"),
        ((IDS, np.asfortranarray(X), Y), "argument 1 is not contiguous"),
        ((IDS, np.zeros(129, "uint8")[1:].view("float32").reshape(4, 8), Y), "not aligned"),
        ((IDS, Y, Y), "argument 2 shares memory"),
        ((IDS + 10**9, X, Y), toy.OUT_OF_RANGE),
    ],
)
def test_the_driver_checks_tvm_callers_itself(module, arguments, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        module["main"](*arguments)


@on_x86
def test_a_cpu_without_the_instructions_is_told_which(tmp_path):
    target = "llvm -mcpu=skylake-avx512 -mattr=+xop"  # no CPU has both
    export(toy.executable(target=target), tmp_path / "model.so")
    message = f"this CPU lacks {', '.join(missing_features(resolve_target(target)))}, which"
    with pytest.raises(tenset.TensetError, match=message):
        tenset.load(tmp_path / "model.so")
    with pytest.raises(RuntimeError, match=message):
        tvm.runtime.load_module(str(tmp_path / "model.so"))["main"](IDS, X, Y)


def test_only_the_entry_points_are_visible(path):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True)
    names = {line.split()[-1] for line in listing.splitlines()}
    assert "__tvm_ffi_main" in names
    assert not names & {"embed", "tenset_network", "__TVMBackendParallelLaunch"}


def test_names_stay_text(tmp_path):
    name = 'a"); exit(1); /* \\ %s%n ??/\n1 é漢'
    plain = toy.executable()
    calls = tuple(
        dataclasses.replace(call, name=name, error=call.error and name) for call in plain.calls
    )
    inputs = (Port(name, (4,), "int64"), Port("self", (4, 8), "float32"))
    path = tmp_path / "-my model's $HOME.so"
    export(dataclasses.replace(plain, inputs=inputs, calls=calls), path)
    model = tenset.load(path)
    np.testing.assert_allclose(model(**{name: IDS, "self": X}), toy.expected(), rtol=1e-6)
    assert model.profile(IDS, X)[0][0] == name
    with pytest.raises(tenset.TensetError, match=re.escape(name)):
        model(-IDS, X)
    with pytest.raises(TypeError, match=re.escape(repr(name))):
        tvm.runtime.load_module(str(path))["main"](X, X, Y)


def test_weights_of_many_pages_survive_strip(tmp_path):
    export(toy.executable(table_at=(6 << 20) - 64), tmp_path / "model.so")
    subprocess.run(["strip", tmp_path / "model.so"], check=True)
    y = tenset.load(tmp_path / "model.so")(IDS, X)
    np.testing.assert_allclose(y, toy.expected(), rtol=1e-6)


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """The bytes of a library with 5 MB of weights, some of an odd length."""
    path, plain = tmp_path_factory.mktemp("heavy") / "model.so", toy.executable(table_at=5 << 20)
    noise = np.random.default_rng(0).integers(0, 256, (5 << 20) - 67, np.uint8)
    export(dataclasses.replace(plain, weights=[(64, noise), *plain.weights]), path)
    np.testing.assert_allclose(tenset.load(path)(IDS, X), toy.expected(), rtol=1e-6)
    return path.read_bytes()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
        lambda data: data[:-8000] + data[-7996:-7992] + data[-8000:-7996] + data[-7992:],
        lambda data: data[: -(5 << 20) - 336].ljust(len(data), b"\0"),
    ],
    ids=["a bit", "two words swapped", "all zeros"],
)
def test_damaged_weights_fail_every_call_through_either_loader(heavy, tmp_path, damage):
    (tmp_path / "bad.so").write_bytes(damage(heavy))
    model = tenset.load(tmp_path / "bad.so")
    for _ in range(2):
        with pytest.raises(tenset.TensetError, match=r"bad\.so: has damaged weights"):
            model(IDS, X)
    del model  # or the system's loader would know the file by that load's name
    with pytest.raises(RuntimeError, match=r"bad\.so: has damaged weights"):
        tvm.runtime.load_module(str(tmp_path / "bad.so"))["main"](IDS, X, Y)


def test_weights_are_checked_where_there_is_no_room_to_copy_them(tmp_path):
    export(toy.executable(table_at=64 << 20), tmp_path / "model.so")
    script = """if True:
        import resource, shutil, numpy as np, psutil, tenset
        with open(shutil.copy("model.so", "bad.so"), "r+b") as file:
            file.seek(-100, 2)
            file.write(b"damage")
        good, bad = (tenset.load(x, 1, huge_pages=True) for x in ("model.so", "bad.so"))
        inputs = np.arange(4), np.ones((4, 8), "float32")
        limit = psutil.Process().memory_info().vms + (48 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            bad(*inputs)
        except tenset.TensetError as error:
            assert "damaged weights" in str(error)
            print(good(*inputs)[0, 0])"""
    printed = last_number([sys.executable, "-c", script], tmp_path)
    assert printed == pytest.approx(DOCUMENTED_RESULT, rel=1e-5)


def test_the_check_passes_and_leaves_nothing(tmp_path):
    check_exportable(tmp_path / "model.so", resolve_target(None))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "environment", "message"),
    [
        ("missing/model.so", {}, "cannot be written"),
        ("model.onnx", {}, r"end it in \.so"),
        ("model.so", {"PATH": "", "CC": ""}, "needs a C compiler, and none is installed"),
        ("model.so", {"CC": "no-such-cc"}, "CC='no-such-cc' is not a program"),
        ("model.so", {"CC": "cc -nostdinc"}, "cannot link it"),
        ("model.so", {"CC": "true"}, "wrote no ELF library"),
    ],
)
def test_what_would_stop_an_export_is_found_first(
    tmp_path, monkeypatch, name, environment, message
):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(tenset.TensetError, match=message):
        check_exportable(tmp_path / name, toy.parse_target("llvm"))


@on_x86
def test_a_compiler_for_another_architecture_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc")
    with pytest.raises(tenset.TensetError, match="it compiles for x86_64"):
        check_exportable(tmp_path / "model.so", resolve_target("llvm -mtriple=aarch64-linux-gnu"))


def test_a_failed_export_keeps_the_old_file(tmp_path):
    (tmp_path / "model.so").write_text("old")
    unwritable = dataclasses.replace(toy.executable(), weights=[(-(1 << 40), toy.table())])
    with pytest.raises(tenset.TensetError, match="cannot be written"):
        export(unwritable, tmp_path / "model.so")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

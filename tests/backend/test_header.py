"""A library from C, with nothing but its header and the C library."""

import ctypes
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tenset
from tenset.backend.export import export
from tenset.backend.header import prefix_of
from tenset.backend.output import writing_output
from tests.backend.test_export import DOCUMENTED_RESULT, last_number, snippets
from tests.runtime import toy
from tests.runtime.open_networks import exported, network_of

STRICT = "-Wall", "-Wextra", "-pedantic", "-Werror"
OLD_GLIBC = os.environ.get("TENSET_OLD_GLIBC")  # a folder with the libraries of glibc 2.28
TWO_MODELS = """
#include <stdio.h>
#include "first.h"
#include "2nd model.h"
int main(void) {
  first_context *a;
  model_2nd_model_context *b;
  int64_t ids[] = {0, 1, 2, 3}, shape[] = {4, 8};
  float x[32] = {0};
  tenset_tensor inputs[] = {{TENSET_INT64, 1, shape, ids}, {TENSET_FLOAT32, 2, shape, x}}, y;
  if (first_new_context(2, &a) || model_2nd_model_new_context(2, &b)) return 1;
  if (first_run(a, inputs, 2, &inputs[1], 1) || model_2nd_model_run(b, inputs, 2, &y, 1)) return 2;
  printf("%.9g\\n", *(const float *)y.data);
  first_free_context(a);
  model_2nd_model_free_context(b);
  return 0;
}
"""


def written(path, seed=0):
    with writing_output(path) as output:
        export(toy.executable(seed), output.draft, name=output.library_name)
    return output


def test_the_documented_c_runs_and_is_strict_c99(tmp_path):
    written(tmp_path / "model.so")
    (tmp_path / "app.c").write_text(snippets("c", "deploying")[0])
    script = snippets("sh", "deploying")[0].replace("c99", " ".join(["c99", *STRICT]))
    assert last_number(["sh", "-ec", script], tmp_path) == pytest.approx(DOCUMENTED_RESULT, 1e-5)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_two_models_live_in_one_cpp_program(tmp_path):
    for seed, name in enumerate(names := ["./first.so", "./2nd model.so"]):
        written(tmp_path / name, seed)
    (tmp_path / "app.cc").write_text(TWO_MODELS)
    subprocess.run(["c++", *STRICT, "app.cc", *names], cwd=tmp_path, check=True)
    expected = toy.expected([0] * 4, toy.expected([0] * 4, 0), seed=1)[0, 0]
    assert last_number(["./a.out"], tmp_path) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("name", ["tenset.so", "tenset_model.so", "kernel.so", "é *.so"])
def test_any_name_gives_a_header_whose_functions_the_library_has(tmp_path, name):
    header = written(tmp_path / name).header
    subprocess.run(["cc", "-std=c99", *STRICT, "-fsyntax-only", "-xc", header], check=True)
    functions = re.findall(rf"\b({prefix_of(name)}_\w+)\(", header.read_text())
    assert "tenset_model_run" not in functions  # which another library would answer
    library = ctypes.CDLL(str(tmp_path / name))
    assert len(functions) > 15 and all(hasattr(library, each) for each in functions)


def test_only_tensets_own_header_is_replaced(tmp_path):
    header = written(tmp_path / "model.so").header
    ours = header.read_text()
    header.write_text(ours + "stale")
    assert written(tmp_path / "model.so").header.read_text() == ours
    for theirs in ("", "int mine;", f"// mine\n{ours}"):
        header.write_text(theirs)
        assert (written(tmp_path / "model.so").header, header.read_text()) == (None, theirs)


def test_importing_a_library_by_mistake_says_what_it_is(tmp_path):
    written(tmp_path / "model.so")
    result = subprocess.run(
        [sys.executable, "-c", "import model"], cwd=tmp_path, capture_output=True
    )
    assert re.search(b"ImportError: .*model.so: is a library of tenset's", result.stderr)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang_builds_the_driver_too(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    text = "m (float[n] x) => (int64[1, k] y) { y = NonZero(x) }"
    model = tenset.load(exported(network_of(text), tmp_path))
    assert model(np.array([0, 2], "float32")).tolist() == [[1]]


@pytest.fixture(scope="module")
def mathematical(tmp_path_factory):
    """With the open driver, a native, and functions that libm has in newer versions too."""
    text = """m (double[n] x) => (int64[1, k] found, double[n] y) {
      found = NonZero(x)
      e = Exp(x)
      p = Pow(e, x)
      y = Mod<fmod = 1>(p, x)
    }"""
    return exported(network_of(text), tmp_path_factory.mktemp("glibc"))


def test_it_needs_only_glibc_2_28_and_can_neither_print_nor_abort(mathematical):
    listing = subprocess.check_output(["objdump", "-p", "-T", mathematical], text=True)
    assert set(re.findall(r"NEEDED +(lib\w+)", listing)) == {"libc", "libm", "libdl", "libpthread"}
    versions = re.findall(r"GLIBC_(\S+?)\)?\s", listing)
    assert (2, 17) <= max(tuple(map(int, x.split("."))) for x in versions) <= (2, 28)
    used = {line.split()[-1] for line in listing.splitlines() if "*UND*" in line}
    assert {"pthread_create", "dlsym"} <= used
    assert not used & {"abort", "exit", "__assert_fail", "printf", "fprintf", "puts", "write"}


@pytest.mark.skipif(not OLD_GLIBC, reason="set TENSET_OLD_GLIBC to a folder with glibc 2.28")
def test_the_loader_of_glibc_2_28_binds_every_symbol(mathematical):
    environment = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_BIND_NOW": "1", "LD_WARN": "1"}
    command = [f"{OLD_GLIBC}/ld-2.28.so", "--library-path", OLD_GLIBC, mathematical]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"{OLD_GLIBC}/libpthread.so.0" in result.stdout and "not found" not in result.stdout

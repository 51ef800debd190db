import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import tenset
from tenset.cli import main

pytestmark = pytest.mark.usefixtures("quick_runs")
ROOT = Path(__file__).parents[2]
MANUAL = "".join(
    (ROOT / "docs" / f"{name}.md").read_text() for name in ("python", "models", "templates", "cuda")
)


def run_examples(page, capsys):
    """Returns the examples' variables. They are a module's, for pickle to find."""
    module = sys.modules["examples"] = ModuleType("examples")
    for language, text in re.findall(
        r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL
    ):
        if language == "python":
            exec(text, vars(module))
        elif language == "sh":
            assert all(main(shlex.split(line)[1:]) == 0 for line in text.splitlines())
        else:
            assert capsys.readouterr().out == text
    return vars(sys.modules.pop("examples"))


def test_the_template_tutorials_run_and_print_what_they_say(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = run_examples("template-tutorials.md", capsys)
    assert "conv2d(28, 64, 64)" in capsys.readouterr().out
    errors = {trial.error for name in ("tuner", "small", "large") for trial in names[name].trials}
    assert errors - {"instantiation_error"} == {""}


def test_the_cuda_tutorial_runs_and_prints_what_it_says(gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trials = run_examples("cuda.md", capsys)["tuner"].trials
    assert {trial.error for trial in trials} - {"instantiation_error"} == {""}


def test_the_examples_run_and_print_what_the_manual_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = run_examples("python.md", capsys)
    assert "Assembly:" in capsys.readouterr().out
    assert names["best"].steps in [record.steps for record in names["records"]]
    assert main(["report", "matmul.json"]) == 0
    assert "matmul 64x96x128" in (tmp_path / "matmul.html").read_text()


def test_every_public_name_exists_and_is_in_the_manual():
    for name in tenset.__all__:
        public = getattr(tenset, name)
        members = dir(public) if isinstance(public, type) and not name.endswith("Error") else []
        for each in [name, *(member for member in members if member[0] != "_")]:
            assert re.search(rf"[`.]{each}\b", MANUAL), each


def test_importing_is_light_and_reading_needs_no_tvm():
    script = """
import sys, tenset
assert "numpy" not in sys.modules
[getattr(tenset, name) for name in tenset.__all__]
assert str(tenset.load_records(sys.argv[1])[0].program())
assert not {"tvm", "tvm_ffi", "llvmlite", "xgboost"} & set(sys.modules)
"""
    log = ROOT / "tests" / "records" / "samples" / "made-up-v1.json"
    result = subprocess.run([sys.executable, "-c", script, log], capture_output=True, check=False)
    assert result.returncode == 0, result.stderr

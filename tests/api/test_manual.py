import re
import shlex
import subprocess
import sys
from pathlib import Path

import tenset
from tenset.cli import main

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "python.md").read_text()


def test_the_examples_run_and_print_what_the_manual_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, text in re.findall(r"```(\w+)\n(.*?)```", MANUAL, re.DOTALL):
        if language == "python":
            exec(text, names)
        elif language == "sh":
            assert all(main(shlex.split(line)[1:]) == 0 for line in text.splitlines())
        else:
            assert capsys.readouterr().out == text
    assert "Assembly:" in capsys.readouterr().out
    assert names["best"].steps in [record.steps for record in names["records"]]
    assert main(["report", "matmul.json"]) == 0
    assert "matmul 64x96x128" in (tmp_path / "matmul.html").read_text()


def test_every_public_name_exists_and_is_in_the_manual():
    for name in tenset.__all__:
        public = getattr(tenset, name)
        members = dir(public) if isinstance(public, type) and name != "TensetError" else []
        for each in [name, *(member for member in members if member[0] != "_")]:
            assert re.search(rf"[`.]{each}\b", MANUAL + (ROOT / "docs/models.md").read_text()), each


def test_importing_is_light_and_reading_needs_no_tvm():
    script = """
import sys, tenset
assert "numpy" not in sys.modules
[getattr(tenset, name) for name in tenset.__all__]
assert str(tenset.load_records(sys.argv[1])[0].program())
assert not {"tvm", "tvm_ffi", "numba", "xgboost"} & set(sys.modules)
"""
    log = ROOT / "tests" / "records" / "samples" / "made-up-v1.json"
    result = subprocess.run([sys.executable, "-c", script, log], capture_output=True, check=False)
    assert result.returncode == 0, result.stderr

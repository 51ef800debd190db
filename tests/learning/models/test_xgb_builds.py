"""The messages. scripts/xgboost_installs.py runs their commands in a real environment."""

import sys
from pathlib import Path
from types import ModuleType

import pytest
import xgboost

from tenset.cli import main
from tenset.learning.models import xgb, xgb_builds
from tenset.learning.models.table import shipped_model_path

SAMPLE = Path(__file__).parents[2] / "records" / "samples" / "made-up-v1.json"
FORCED = "pip install --force-reinstall --no-deps"


@pytest.fixture
def install(tmp_path, monkeypatch, capsys):
    """In a folder with a dataset. It says which builds pip lists."""
    monkeypatch.chdir(tmp_path)
    assert main(["make-dataset", "--logs", str(SAMPLE), "--min-sample-size", "1"]) == 0
    capsys.readouterr()
    monkeypatch.setattr(xgboost, "__version__", "3.1.0")
    return lambda *builds: monkeypatch.setattr(
        xgb_builds, "_version_of", dict.fromkeys(builds, "3.1.0").get
    )


@pytest.mark.parametrize(
    ("builds", "has_cuda", "ending"),
    [
        (["xgboost-cpu"], False, "for a GPU, run: pip install xgboost==3.1.0"),
        (["xgboost-cpu", "xgboost"], False, f"for a GPU, run: {FORCED} xgboost==3.1.0"),
        (["xgboost-cpu", "xgboost"], True, "found no GPU that it can use, and took the CPU."),
    ],
)
def test_use_gpu_says_what_it_lacks(install, builds, has_cuda, ending, monkeypatch, capsys):
    install(*builds)
    asked = []
    monkeypatch.setattr(xgboost, "build_info", lambda: {"USE_CUDA": has_cuda})
    monkeypatch.setattr(xgb, "_finds_gpu", lambda: asked.append(True) or False)
    assert main(["train", "--use-gpu"]) == 0
    (line,) = (each for each in capsys.readouterr().out.splitlines() if "GPU" in each)
    assert line.endswith(ending) and bool(asked) == has_cuda and Path("xgb.pkl").exists()


@pytest.mark.parametrize(
    ("builds", "left", "command"),
    [
        (["xgboost-cpu"], None, f"{FORCED} xgboost-cpu==3.1.0"),
        (["xgboost"], ModuleType("xgboost"), f"{FORCED} xgboost==3.1.0"),  # an empty folder
        ([], None, "pip install xgboost-cpu"),
    ],
)
def test_removed_files_get_one_line_with_the_repair(
    install, builds, left, command, monkeypatch, capsys
):
    install(*builds)
    monkeypatch.setitem(sys.modules, "xgboost", left)
    monkeypatch.delitem(sys.modules, xgb.__name__)
    for words in (["train"], ["eval-model", "--model-file", str(shipped_model_path())]):
        assert main([*words, *["--log-file", str(SAMPLE)] * (len(words) > 1)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert "XGBoost cannot be imported" in line and line.endswith(f"run: {command}")

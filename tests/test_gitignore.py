import shutil
import subprocess
from pathlib import Path

import pytest

WRITTEN = [
    "resnet_50-B1-llvm.json", "resnet_50-B1-llvm.json.tasks", "resnet_50-B1-llvm.1.json.tasks",
    "results.tsv", "model.onnx", "model.so", "model-B1-llvm.html", "dataset.pkl", "xgb.pkl",
    "dataset/network_info/a.tasks",
]  # fmt: skip


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_what_the_readmes_commands_write_is_ignored_and_samples_are_not(tmp_path):
    shutil.copy(Path(__file__).parents[1] / ".gitignore", tmp_path)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    samples = [f"tests/released/samples/{name}" for name in WRITTEN]
    command = ["git", "check-ignore", *WRITTEN, *samples]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == WRITTEN

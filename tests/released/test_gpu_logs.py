"""samples/gpu/ is a log of the mock GPU, whose times mean nothing. Never write it again."""

import json
import shutil

import onnx

from tests.released.contents import SAMPLES
from tests.released.networks import NETWORKS


def test_a_gpus_log_replays_with_every_trial(gpu_mocked, call_tenset, tmp_path):
    shutil.copytree(SAMPLES / "gpu", tmp_path, dirs_exist_ok=True)
    onnx.save(NETWORKS["cnn"](), tmp_path / "cnn.onnx")
    flags = "--target", "cuda", "--log-file", "cnn.json", "--eval-only", "--json"
    result = json.loads(call_tenset("tune", "--network", "cnn.onnx", *flags, cwd=tmp_path).stdout)
    assert (result["trials"], result["tuned_tasks"]) == (12, result["tasks"])
    assert result["max_relative_error"] < 1e-5

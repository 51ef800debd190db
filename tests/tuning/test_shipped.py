import lzma
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from tenset.program.operators.recognise import describe, signature
from tenset.records.folders import SHIPPED_RECORDS
from tenset.records.task_file import read_task_file, task_file_of
from tenset.tuning.imported import built_in_tasks

ROOT = Path(__file__).parents[2]


def test_the_shipped_records_hold_no_task_of_the_networks_that_judge_them():
    """The records are only counted here. tests/cli/test_tune.py has make-dataset read them all."""
    logs = [*SHIPPED_RECORDS.glob("*.json.xz")]
    graphs = [task.graph for log in logs for task in read_task_file(task_file_of(log)).tasks]
    shipped = set(map(signature, graphs))
    records = sum(lzma.decompress(log.read_bytes()).count(b"\n{") for log in logs)
    assert records >= 150_000 and len(shipped) >= 1000
    for network in ("resnet_50", "mobilenet_v2", "bert_base"):
        assert not shipped & {signature(task.graph) for task in built_in_tasks(network)}
    matmuls = (x for x in map(describe, graphs) if "matmul" in x)
    widths = {match.groups() for x in matmuls if (match := re.search(r"x(\d+)x(\d+)\b", x))}
    for width in (384, 768):  # MiniLM's and BERT-base's layers, at any length
        layers = [(1, 1), (1, 3), (1, 4), (4, 1)]
        assert len(widths) > 50 and not widths & {
            (f"{a * width}", f"{b * width}") for a, b in layers
        }


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    files = {
        str(path.relative_to(ROOT))
        for path in (ROOT / "tenset").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert "tenset/shipped/xgb.pkl" in files and files <= set(zipfile.ZipFile(wheel).namelist())
    assert sum((ROOT / name).stat().st_size for name in files) < 20e6

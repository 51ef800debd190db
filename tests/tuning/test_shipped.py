import subprocess
import sys
import zipfile
from pathlib import Path

from tenset.networks import zoo
from tenset.networks.importer import import_network
from tenset.operators.recognise import signature
from tenset.records.folders import SHIPPED_RECORDS
from tenset.records.tuning_log import read_tuning_log
from tenset.tuning.subject import tasks_of

ROOT = Path(__file__).parents[2]


def test_the_shipped_records_hold_no_task_of_resnet_50():
    logs = [read_tuning_log(log) for log in SHIPPED_RECORDS.glob("*.json.xz")]
    shipped = {signature(task.graph) for log in logs for task in log.task_file.tasks}
    resnet = {
        signature(task.graph) for task in tasks_of(import_network(zoo.build("resnet_50"), ""))
    }
    assert sum(len(log.trials) for log in logs) >= 5000 and not shipped & resnet
    assert sum(path.stat().st_size for path in SHIPPED_RECORDS.iterdir()) < 3e6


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

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "public").is_dir():
        pytest.skip("needs the public data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def public_cpu(shared, tmp_path_factory):
    """TenSet's `dataset` folder."""
    folder = tmp_path_factory.mktemp("public")
    with tarfile.open(shared / "public" / "tenset_cpu.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "dataset"


@pytest.fixture(scope="session")
def run_tenset():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "tenset", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run

import base64
import hashlib
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

import tenset
from tenset.backend.wheel import library_in, package_of
from tests.backend.test_export import DOCUMENTED_RESULT, snippets
from tests.backend.test_header import written


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return written(tmp_path_factory.mktemp("wheel") / "model.whl").path


def test_it_is_named_and_recorded_as_pip_expects(wheel):
    name, version, _, tags = parse_wheel_filename(wheel.name)
    assert (name, str(version), [*wheel.parent.iterdir()]) == ("model", "1.0.0", [wheel])
    assert tags <= set(sys_tags()) and "manylinux_2_28" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        *rows, last = archive.read("model-1.0.0.dist-info/RECORD").decode().splitlines()
        assert [row.split(",")[0] for row in [*rows, last]] == archive.namelist()
        for path, digest, size in (row.split(",") for row in rows):
            content = archive.read(path)
            expected = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode()
            assert (f"{digest}=", int(size)) == (f"sha256={expected}", len(content))
        metadata = archive.read("model-1.0.0.dist-info/METADATA").decode()
        assert metadata.count("Requires-Dist") == metadata.count("Requires-Dist: numpy") == 1
        loader = Path(tenset.__file__).parent / "runtime/library.py"
        assert archive.read("model/_runtime/library.py") == loader.read_bytes()


def test_the_documented_python_runs_with_the_wheel_and_numpy_alone(wheel, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "-q"]
    subprocess.run([*pip, "--target", tmp_path, wheel], check=True)
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / part.name).symlink_to(part)
    script = snippets("python", "deploying")[1] + "print(model.load(threads=1).threads)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-SPc", script], env=environment)
    assert [*map(float, printed.split())] == pytest.approx([DOCUMENTED_RESULT, 1], 1e-5)


def test_its_library_can_be_taken_out(wheel, tmp_path):
    with library_in(wheel) as library:
        assert tenset.load(library).outputs[0].name == "y"
    (tmp_path / "cut.whl").write_bytes(wheel.read_bytes()[:5000])
    with pytest.raises(tenset.TensetError, match="is damaged"), library_in(tmp_path / "cut.whl"):
        pass


@pytest.mark.parametrize(
    ("name", "module", "version"),
    [
        ("m", "m", "1.0.0"),
        ("all-MiniLM-L6-v2", "all_MiniLM_L6_v2", "1.0.0"),
        ("resnet-50", "resnet_50", "1.0.0"),
        ("model.int8-2.10", "model_int8", "2.10"),
        ("model-0.3.1-py3-none-any", "model", "0.3.1"),
    ],
)
def test_the_file_names_the_module(name, module, version):
    assert package_of(Path(f"{name}.whl")) == (module, version)


@pytest.mark.parametrize(
    "name", ["3d", "my model", "modèle", "a_", "class", "json", "numpy", "a\nb"]
)
def test_a_name_that_could_not_be_imported_is_refused(name):
    with pytest.raises(tenset.TensetError, match=r"\.whl: (cannot name|Python has another use)"):
        package_of(Path(f"{name}.whl"))

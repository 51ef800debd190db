import base64
import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

import tenset
from tenset.backend.export import export
from tenset.backend.wheel import library_in, package_of, write_wheel
from tests.backend.test_export import DOCUMENTED_RESULT, snippets
from tests.backend.test_header import written
from tests.runtime import toy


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


def test_two_wheels_in_one_process_each_run_their_own_network(tmp_path):
    for seed, name in enumerate(("first", "second")):
        export(toy.executable(seed), library := tmp_path / f"{name}.so")
        shutil.unpack_archive(write_wheel(library, library.with_suffix(".whl")), tmp_path, "zip")
    np.savez(tmp_path / "inputs.npz", ids=toy.IDS, x=toy.X)
    script = """
import numpy, first, second
libraries, inputs = [first.load(), second.load()], dict(numpy.load("inputs.npz"))
numpy.save("outputs.npy", [each(inputs["ids"], inputs["x"]) for each in libraries])"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = [toy.expected(seed=seed) for seed in (0, 1)]
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npy"), expected, 1e-5)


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

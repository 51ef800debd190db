import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import tenset.runtime
from tenset.backend.export import export
from tests.runtime import toy

SCRIPT = """
import pickle, sys
import numpy as np
before = set(sys.modules)
sys.modules["tenset"] = None
from shipped.library import load
with np.load("inputs.npz") as inputs:
    np.save("output.npy", pickle.loads(pickle.dumps(load("toy.so")))(*inputs.values()))
added = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*sorted(added - sys.stdlib_module_names - {"numpy", "tenset"}))
"""


def test_a_copy_of_the_runtime_runs_a_library_with_numpy_alone(tmp_path):
    shutil.copytree(Path(tenset.runtime.__file__).parent, tmp_path / "shipped")
    export(toy.executable(), tmp_path / "toy.so")
    np.savez(tmp_path / "inputs.npz", toy.IDS, toy.X)
    modules = [f"shipped.{path.stem}" for path in (tmp_path / "shipped").glob("[a-z]*.py")]
    script = SCRIPT.replace("with np", f"import {', '.join(modules)}\nwith np")
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == ["shipped"]
    np.testing.assert_allclose(np.load(tmp_path / "output.npy"), toy.expected(), rtol=1e-6)

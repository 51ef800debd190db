"""Install tenset beside XGBoost's full build in each order, and run the commands that it names.

    python scripts/xgboost_installs.py

It takes some minutes, 2 GB in a temporary folder and a package index, so the tests leave it out.
No GPU is needed: it sees which build is in effect, and that training works.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EARLIER = "12d068b"  # a commit that depends on the full build
RECORDS = ROOT / "tests" / "records" / "samples" / "made-up-v1.json"


def run(folder: Path, line: str, status: int = 0) -> str:
    """With a program of the environment in that folder. Returns all that it printed."""
    program, *words = shlex.split(line)
    command = [folder / "venv" / "bin" / program, *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    printed = done.stdout + done.stderr
    assert done.returncode == status and "Traceback" not in printed, f"{line}\n{printed}"
    return printed


def pip(folder: Path, words: str) -> None:
    print(f"  pip {words}", flush=True)
    run(folder, f"pip {words}")


def follow(folder: Path, printed: str) -> None:
    (line,) = (each for each in printed.splitlines() if "run: pip " in each)
    print(f"  > {line}")
    pip(folder, line.partition("run: pip ")[2])


def expect(folder: Path, has_cuda: bool) -> str:
    """Returns what training printed."""
    found = run(folder, "python -c \"import xgboost; print(xgboost.build_info()['USE_CUDA'])\"")
    assert found.strip() == str(has_cuda), found
    run(folder, f"tenset make-dataset --logs {shlex.quote(str(RECORDS))} --min-sample-size 1")
    printed = run(folder, "tenset train --use-gpu")
    assert ("run: pip" in printed) != has_cuda, printed
    return printed


def switch_to_full(folder: Path) -> None:
    follow(folder, expect(folder, has_cuda=False))
    expect(folder, has_cuda=True)
    run(folder, "pip check")


def uninstall_and_repair(folder: Path, build: str) -> None:
    pip(folder, f"uninstall -y {build}")
    for line in ("train", "tune --network dcgan --n-trials 0"):
        printed = run(folder, f"tenset {line}", status=1)
        assert "XGBoost cannot be imported" in printed.splitlines()[-1], printed
    follow(folder, printed)
    expect(folder, has_cuda=build == "xgboost-cpu")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, install = Path(name), f"install --no-compile {shlex.quote(str(ROOT))}"
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        print("tenset, and then xgboost")
        pip(folder, install)
        assert "nvidia" not in run(folder, "pip freeze")
        switch_to_full(folder)
        uninstall_and_repair(folder, "xgboost-cpu")

        print("xgboost, and then tenset")
        pip(folder, "uninstall -y tenset xgboost")
        pip(folder, "install xgboost")
        pip(folder, install)
        switch_to_full(folder)
        uninstall_and_repair(folder, "xgboost")

        print(f"An upgrade from {EARLIER}")
        pip(folder, "uninstall -y tenset xgboost-cpu")
        archive = folder / "earlier.tar"
        git = ["git", "-C", ROOT, "archive", "--prefix=tenset/", "-o", archive, EARLIER]
        subprocess.run(git, check=True)
        pip(folder, f"install --no-compile ./{archive.name}")
        assert "xgboost-cpu" not in run(folder, "pip freeze")
        pip(folder, f"{install} --upgrade")
        switch_to_full(folder)
        uninstall_and_repair(folder, "xgboost")
    print("All work.")


if __name__ == "__main__":
    main()

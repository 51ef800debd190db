"""The public records, and the peer that reads them."""

import argparse
import os
import random
import subprocess
import tarfile
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shared",
        type=Path,
        default=SHARED,
        help="holds public/tenset_cpu.tar.xz and reference/ansor_reference.py",
    )
    parser.add_argument(
        "--ansor",
        type=Path,
        metavar="VENV",
        help="a virtual environment with TVM 0.19; without it, no peer runs",
    )
    parser.add_argument(
        "--peer-share",
        type=float,
        default=1,
        metavar="SHARE",
        help="run the peer on this share of the logs",
    )
    parser.add_argument("--seed", type=int, default=0)


def unpack(shared: Path, folder: Path) -> list[Path]:
    """Makes `folder`/dataset, and returns its logs."""
    with tarfile.open(shared / "public" / "tenset_cpu.tar.xz") as archive:
        archive.extractall(folder)
    return sorted(folder.glob("dataset/measure_records/*/*.json"))


def peer_logs(arguments: argparse.Namespace, logs: list[Path]) -> list[Path]:
    count = min(max(round(len(logs) * arguments.peer_share), 1), len(logs))
    return sorted(random.Random(arguments.seed).sample(logs, count))


def ansor_interpreter(venv: Path) -> tuple[Path, dict[str, str]]:
    """Its Python, and the environment that it needs."""
    libraries = os.pathsep.join(map(str, venv.absolute().glob("lib/*/site-packages/llvm/lib")))
    settings = {"LD_LIBRARY_PATH": libraries, "TOPHUB_LOCATION": "NONE"}
    return venv.absolute() / "bin" / "python", os.environ | settings


def run_ansor(arguments: argparse.Namespace, *words: object) -> str:
    python, environment = ansor_interpreter(arguments.ansor)
    command = [python, arguments.shared / "reference" / "ansor_reference.py", *words]
    return subprocess.run(
        list(map(str, command)), env=environment, check=True, text=True, stdout=subprocess.PIPE
    ).stdout

"""Write a kit.

run.py, portable/   what runs there
tenset/, include/   the runtime with its driver, a few more files of tenset's, and two headers
kit.json            what the kit holds
networks/NAME/      the graph for each peer, a folder of kernels for each library, and gpu/
launches/, cuda/    sources
arrays/             inputs, reference outputs, small weights and the orders of packed ones
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx

import tenset
from tenset.backend.cuda.nvcc import OPTIONS as NVCC_OPTIONS
from tenset.backend.executable import Call, Executable, Kernel, Place
from tenset.backend.export import LINK_OPTIONS, library_parts
from tenset.backend.export_source import WEIGHTS_SECTION
from tenset.backend.linker import C_OPTIONS
from tenset.backend.targets import resolve_target
from tenset.errors import TensetError
from tenset.measure.tolerance import TOLERANCES
from tenset.program.target import Target
from tenset.runtime.ports import Port
from tenset.system.files import temporary
from tenset.system.imports import import_quickly

from .cuda_programs import CASES, Case, pack_cuda
from .gpu_networks import GpuWish
from .networks import pack_network
from .portable.machine import answer

MOST_BYTES = 50_000_000
_HERE, _TENSET = Path(__file__).parent, Path(tenset.__file__).parent
_BORROWED = (  # besides the runtime; they import only it, each other and NumPy
    "errors.py", "system/files.py", "backend/checksum.py", "backend/weights_segment.py",
    "measure/timing.py", "program/target.py", "backend/executable.py", "backend/c_text.py",
    "backend/cuda/plan.py", "backend/cuda/export_source.py", "measure/gpu_requests.py",
    "measure/gpu_trial.c",
)  # fmt: skip


def pack(
    folder: Path,
    models: Mapping[str, Callable[[], onnx.ModelProto]],
    targets: Mapping[str, str],
    cores: Sequence[int],
    seed: int,
    say: Callable[[str], None],
    cuda_cases: Sequence[Case] = CASES,
    gpu: GpuWish | None = None,
) -> int:
    """Returns its bytes. `targets` are by the names that a run shows."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise TensetError(f"{folder}: exists, and is not an empty folder; name a new one")
    import_quickly("tvm")
    resolved = {name: resolve_target(text) for name, text in targets.items()}
    whole = folder.resolve()
    with temporary(whole.with_name(f".{os.getpid()}.{whole.name}")) as draft:
        try:
            draft.mkdir(parents=True)
        except OSError as error:
            raise TensetError(
                f"{folder}: cannot be written ({error.strerror}); name another folder"
            ) from error
        _copy_code(draft)
        _pack_launches(draft / "launches")
        contents = {
            "commit": answer(["git", "-C", str(_TENSET), "describe", "--always", "--dirty"]),
            "seed": seed,
            "c_options": C_OPTIONS,
            "link_options": LINK_OPTIONS,
            "nvcc_options": NVCC_OPTIONS,
            "weights_section": WEIGHTS_SECTION,
            "tolerances": TOLERANCES["float32"]._asdict(),
            "cuda": pack_cuda(draft / "cuda", cuda_cases),
            "networks": {
                name: pack_network(draft, name, build(), resolved, cores, seed, say, gpu)
                for name, build in models.items()
            },
        }
        (draft / "kit.json").write_text(json.dumps(contents))
        size_bytes = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
        if size_bytes >= MOST_BYTES:
            raise TensetError(
                f"{folder}: would take {size_bytes / 1e6:.0f} MB, and a kit stays under "
                f"{MOST_BYTES / 1e6:.0f}; pack fewer networks, targets, core counts or candidates"
            )
        draft.replace(whole)
    return size_bytes


def _copy_code(kit: Path) -> None:
    from tvm_ffi import libinfo

    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(_HERE / "portable", kit / "portable", ignore=ignore)
    shutil.copytree(_TENSET / "runtime", kit / "tenset/runtime", ignore=ignore)
    files = {
        "run.py": _HERE / "run.py",
        "include/tvm/ffi/c_api.h": Path(libinfo.find_include_path(), "tvm/ffi/c_api.h"),
        "include/dlpack/dlpack.h": Path(libinfo.find_dlpack_include_path(), "dlpack/dlpack.h"),
        **{f"tenset/{name}": _TENSET / name for name in _BORROWED},
    }
    for name, source in files.items():
        (kit / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, kit / name)
    for name in _BORROWED:  # a regular package comes before a tenset that is installed there
        (kit / "tenset" / name).with_name("__init__.py").touch()
    trial = subprocess.run(
        [sys.executable, "-B", kit / "run.py", "--help"], capture_output=True, text=True
    )
    if trial.returncode:
        raise TensetError(
            f"the kit would not start ({trial.stderr.splitlines()[-1]}); "
            f"list what it imports of tenset in {Path(__file__).name}"
        )


def _pack_launches(folder: Path) -> None:
    """A network whose one kernel is launches.c."""
    places = Place("input", 0), Place("output", 0), Place("arena", 0)
    executable = Executable(
        Target("llvm"),
        (Port("wanted", (2,), "float32"),),
        (Port("mean_seconds", (1,), "float32"),),
        (Call("launches", Kernel("launches", b"", 0), places),),
        weights=(),
        weights_bytes=0,
        arena_bytes=0,
    )
    folder.mkdir()
    (folder / "network.c").write_bytes(library_parts(executable)["network.c"])
    shutil.copy(_HERE / "launches.c", folder)

"""Write an executable as one shared library: its kernels, its weights and a driver in C."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import tvm_ffi

from tenset.backend.executable import Executable, Script
from tenset.backend.export_source import WEIGHTS_SECTION, network_source
from tenset.backend.linker import (
    DRIVER,
    Sources,
    compiled_once,
    find_compiler,
    kept_objects,
    objects_of,
    run_compiler,
)
from tenset.backend.storage import aligned
from tenset.backend.targets import architecture_of, required_features
from tenset.backend.weights_segment import append_weights
from tenset.errors import TensetError
from tenset.program.target import Target
from tenset.runtime.elf import read_elf
from tenset.runtime.manifest import Manifest
from tenset.system.files import check_writable, replacing, temporary_folder
from tenset.system.pool import Pool

_WEIGHTS_ADDRESS = 1 << 30  # above all code and data, and within reach of 32-bit offsets
_PACKED_AHEAD, _PACKED_AHEAD_BYTES = 4, 256 << 20  # weights; and the most that all may take
# gcc 12 vectorizes loops of unknown length only at -O3. Fused products would round unlike NumPy's.
_NATIVE_OPTIONS = ("-O3", "-ffp-contract=off")
LINK_OPTIONS = (  # these follow the files
    "-shared", "-lm", "-ldl",
    "-Wl,--version-script=exports.map,--strip-debug,-z,defs,-z,noexecstack,-z,now",
    f"-Wl,--section-start={WEIGHTS_SECTION}={_WEIGHTS_ADDRESS:#x}",
)  # fmt: skip


def check_exportable(path: Path, target: Target) -> None:
    """Fail before tuning if `export` would fail after it, by linking a network of nothing."""
    _check_path(path)
    with _linked(Executable(target, (), (), (), (), 0, 0), path):
        pass


def begin_check(path: Path, target: Target, pool: Pool) -> Callable[[], None]:
    """`check_exportable` in two halves, between which a worker compiles the driver."""
    _check_path(path)
    compiler = find_compiler(architecture_of(target), f"{path}: writing it")
    future = pool.submit(objects_of, compiler, _driver())

    def finish() -> None:
        kept_objects.update(future.result().value or {})
        check_exportable(path, target)

    return finish


def export(executable: Executable, path: Path) -> None:
    _check_path(path)
    with _linked(executable, path) as library:
        try:
            with replacing(path) as draft:
                shutil.copy(library, draft)
                with draft.open("r+b") as file:
                    size_bytes = aligned(executable.weights_bytes)
                    append_weights(file, WEIGHTS_SECTION, _packed_ahead(executable), size_bytes)
        except OSError as error:
            raise TensetError(
                f"{path}: cannot be written ({error.strerror}); free space or use another disk"
            ) from error


def _check_path(path: Path) -> None:
    check_writable(path)
    if path.suffix != ".so":
        raise TensetError(f"{path}: TVM knows a library by its name; end it in .so")


def _manifest_of(executable: Executable) -> Manifest:
    script = executable.script
    manifest = Manifest(
        (script or executable).inputs,
        (script or executable).outputs,
        {name: int(limit) for name, limit in executable.index_limits.items()},
        str(executable.target),
        tuple(required_features(executable.target)),
        script.call_names if script else tuple(call.name for call in executable.calls),
        tvm_ffi.__version__,
        {name: value.item() for name, value in executable.input_values.items()},
        constants_digest=executable.constants_digest,
        bounds=executable.bounds,
    )
    if not script:
        return manifest
    axes = zip(script.inputs, script.room_axes, strict=False)
    growing = {port.name: axis for port, axis in axes if axis >= 0}
    return replace(
        manifest,
        is_open=True,
        open_ranges=script.ranges,
        growing_axes=growing,
        sample=script.sample,
    )


def library_parts(executable: Executable) -> dict[str, bytes]:
    """The files that are linked with the driver, by name."""
    kernels = {kernel.symbol: kernel for kernel in executable.kernels}.values()
    parts = {f"{number}.o": kernel.object_code for number, kernel in enumerate(kernels)}
    return parts | {"network.c": network_source(executable, _manifest_of(executable)).encode()}


def _driver(script: Script | None = None) -> Sources:
    plain = [*sorted(DRIVER.glob("*.c")), *(sorted(DRIVER.glob("open/*.c")) if script else ())]
    natives = (DRIVER / "natives" / f"{name}.c" for name in (script.natives if script else ()))
    return [*((each, ()) for each in plain), *((each, _NATIVE_OPTIONS) for each in natives)]


def _packed_ahead(executable: Executable) -> Iterator[tuple[int, np.ndarray]]:
    """The next weight is packed while one is written, if memory is no concern."""
    weights = iter(executable.weights)
    if executable.weights_bytes > _PACKED_AHEAD_BYTES:
        yield from weights
        return
    with ThreadPoolExecutor(1) as thread:
        coming = [thread.submit(next, weights, None) for _ in range(_PACKED_AHEAD)]
        while weight := coming.pop(0).result():
            coming.append(thread.submit(next, weights, None))
            yield weight


@contextmanager
def _linked(executable: Executable, path: Path) -> Iterator[Path]:
    """A temporary library that lacks only its weights. `path` is for messages."""
    architecture = architecture_of(executable.target)
    compiler = find_compiler(architecture, f"{path}: writing it")
    parts = library_parts(executable)
    with temporary_folder(path) as folder:
        shutil.copy(DRIVER / "exports.map", folder)
        objects, problem = compiled_once(compiler, _driver(executable.script), folder)
        parts |= {f"driver{number}.o": code for number, code in enumerate(objects)}
        for part, content in parts.items():
            (folder / part).write_bytes(content)
        problem = (
            problem
            or run_compiler([*compiler, "-o", "library.so", *parts, *LINK_OPTIONS], folder)
            or _check_layout(folder / "library.so", architecture)
        )
        if problem:
            raise TensetError(
                f"{path}: {compiler[0]} cannot link it ({problem}); "
                f"set CC to a C compiler for {architecture} Linux, with the C library's headers"
            )
        yield folder / "library.so"


def _check_layout(library: Path, architecture: str) -> str:
    try:
        with library.open("rb") as file:
            elf = read_elf(file)
    except (OSError, ValueError, EOFError):
        return "it wrote no ELF library"
    if elf.architecture != architecture:
        return f"it compiles for {elf.architecture}"
    highest = elf.segments[elf.segments["address"].argmax()]
    if (highest["address"], highest["memory_size"]) != (_WEIGHTS_ADDRESS, 1):
        return "its linker gives the weights no segment of their own"
    return ""

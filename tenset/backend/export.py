"""Write an executable as one shared library: its kernels, its weights and a driver in C."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import tvm_ffi

from tenset.backend.executable import Executable
from tenset.backend.export_source import WEIGHTS_SECTION, network_source
from tenset.backend.linker import DRIVER, compiled_once, find_compiler, run_compiler
from tenset.backend.storage import aligned
from tenset.backend.targets import architecture_of, required_features
from tenset.backend.weights_segment import append_weights
from tenset.errors import TensetError
from tenset.program.target import Target
from tenset.runtime.elf import read_elf
from tenset.runtime.manifest import Manifest
from tenset.system.files import check_writable, replacing, temporary_folder

_WEIGHTS_ADDRESS = 1 << 30  # above all code and data, and within reach of 32-bit offsets
# gcc 12 vectorizes loops of unknown length only at -O3. Fused products would round unlike NumPy's.
_NATIVE_OPTIONS = ("-O3", "-ffp-contract=off")
LINK_OPTIONS = (  # these follow the files
    "-shared", "-lm", "-ldl",
    "-Wl,--version-script=exports.map,--strip-debug,-z,defs,-z,noexecstack,-z,now",
    f"-Wl,--section-start={WEIGHTS_SECTION}={_WEIGHTS_ADDRESS:#x}",
)  # fmt: skip


def check_exportable(path: Path, target: Target, links: bool = True) -> None:
    """Fail before tuning if `export` would fail after it, by linking a network of nothing."""
    _check_path(path)
    if not links:
        find_compiler(architecture_of(target), f"{path}: writing it")
        return
    with _linked(Executable(target, (), (), (), (), 0, 0), path):
        pass


def export(executable: Executable, path: Path) -> None:
    _check_path(path)
    with _linked(executable, path) as library:
        try:
            with replacing(path) as draft:
                shutil.copy(library, draft)
                with draft.open("r+b") as file:
                    size_bytes = aligned(executable.weights_bytes)
                    append_weights(file, WEIGHTS_SECTION, executable.weights, size_bytes)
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


@contextmanager
def _linked(executable: Executable, path: Path) -> Iterator[Path]:
    """A temporary library that lacks only its weights. `path` is for messages."""
    architecture = architecture_of(executable.target)
    compiler = find_compiler(architecture, f"{path}: writing it")
    parts = library_parts(executable)
    natives = executable.script.natives if executable.script else ()
    with temporary_folder(path) as folder:
        shutil.copy(DRIVER / "exports.map", folder)
        driver: list[tuple[Path, tuple]] = [(x, ()) for x in sorted(DRIVER.glob("*.c"))]
        driver += [(x, ()) for x in sorted(DRIVER.glob("open/*.c")) if executable.script]
        driver += [(DRIVER / "natives" / f"{name}.c", _NATIVE_OPTIONS) for name in natives]
        objects, problem = compiled_once(compiler, driver, folder)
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

"""Write an executable as one shared library: its kernels, its weights and a driver in C."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import tvm_ffi

from tenset.backend.cuda.export_source import gpu_parts
from tenset.backend.executable import Executable
from tenset.backend.export_source import WEIGHTS_SECTION, network_source
from tenset.backend.header import aliases_of
from tenset.backend.joined_weights import JoinedWeights, join_weights
from tenset.backend.linker import (
    DRIVER,
    Sources,
    compiled_once,
    find_compiler,
    kept_objects,
    run_compiler,
)
from tenset.backend.old_glibc import stub_libraries
from tenset.backend.output import check_output
from tenset.backend.targets import architecture_of, preference, required_features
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
    "-shared", "-static-libgcc", "-lm", "-ldl",
    "-Wl,--version-script=exports.map,--strip-debug,-Bsymbolic,-z,defs,-z,noexecstack,-z,now",
    "-Wl,-z,nopack-relative-relocs",  # which need glibc 2.36
    f"-Wl,--section-start={WEIGHTS_SECTION}={_WEIGHTS_ADDRESS:#x}",
)  # fmt: skip


def check_exportable(path: Path, target: Target) -> None:
    """Fail before tuning if `export` would fail after it, by linking a network of nothing."""
    nothing = join_weights([Executable(target, (), (), (), (), 0, 0)])
    with _linked(nothing, path, check_output(path)):
        pass


def begin_check(path: Path, target: Target, pool: Pool) -> Callable[[], None]:
    """`check_exportable` in two halves, between which a worker compiles the driver."""
    check_output(path)
    future = pool.submit(
        _fixed_parts, find_compiler(architecture_of(target), f"{path}: writing it")
    )

    def finish() -> None:
        kept_objects.update(future.result().value or {})
        check_exportable(path, target)

    return finish


def export(
    executable: Executable, path: Path, others: Sequence[Executable] = (), name: str = ""
) -> None:
    """`others` are the same network for other targets. `name` is the one that the file will have
    in the end, after which its functions are called."""
    check_writable(path)
    joined = join_weights(sorted([executable, *others], key=lambda x: preference(x.target)))
    is_small = joined.size_bytes <= _PACKED_AHEAD_BYTES
    weights = _packed_ahead(iter(joined.weights)) if is_small else joined.weights
    with _linked(joined, path, name or path.name) as library:
        try:
            with replacing(path) as draft:
                shutil.copy(library, draft)
                with draft.open("r+b") as file:
                    append_weights(file, WEIGHTS_SECTION, weights, [*joined.readers])
        except OSError as error:
            raise TensetError(
                f"{path}: cannot be written ({error.strerror}); free space or use another disk"
            ) from error


def _fixed_parts(compiler: Sequence[str]) -> dict[tuple[str, ...], bytes]:
    """For another process's `kept_objects`. That one will meet any complaint itself."""
    with temporary_folder() as folder:
        compiled_once(compiler, _driver(), folder)
        stub_libraries(compiler, folder)
    return kept_objects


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
        onnx=executable.onnx,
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
    """The files that are linked with the driver, or included, by name."""
    return _parts(join_weights([executable]))


def _parts(joined: JoinedWeights) -> dict[str, bytes]:
    source = {"network.c": network_source(joined, [*map(_manifest_of, joined.builds)]).encode()}
    if joined.builds[0].target.is_gpu:
        return gpu_parts(joined.builds[0]) | source
    # Of a helper that several kernels define, the linker keeps the first: one that any CPU runs.
    kernels = {x.symbol: x for build in reversed(joined.builds) for x in build.kernels}.values()
    return {f"{number}.o": kernel.object_code for number, kernel in enumerate(kernels)} | source


def _driver(builds: Sequence[Executable] = ()) -> Sources:
    scripts = [build.script for build in builds if build.script]
    plain = [*sorted(DRIVER.glob("*.c")), *(sorted(DRIVER.glob("open/*.c")) if scripts else ())]
    plain += sorted(DRIVER.glob("cuda/*.c")) if any(x.target.is_gpu for x in builds) else ()
    names = dict.fromkeys(name for script in scripts for name in script.natives)
    natives = (DRIVER / "natives" / f"{name}.c" for name in names)
    return [*((each, ()) for each in plain), *((each, _NATIVE_OPTIONS) for each in natives)]


def _packed_ahead(weights: Iterator[tuple[int, np.ndarray]]) -> Iterator[tuple[int, np.ndarray]]:
    """The next weight is packed while one is written."""
    with ThreadPoolExecutor(1) as thread:
        coming = [thread.submit(next, weights, None) for _ in range(_PACKED_AHEAD)]
        while weight := coming.pop(0).result():
            coming.append(thread.submit(next, weights, None))
            yield weight


@contextmanager
def _linked(joined: JoinedWeights, path: Path, name: str) -> Iterator[Path]:
    """A temporary library that lacks only its weights. `path` is for messages."""
    architecture = architecture_of(joined.builds[0].target)
    compiler = find_compiler(architecture, f"{path}: writing it")
    parts, aliases = _parts(joined), aliases_of(name)
    exported = "global: " + "".join(f"{alias}; " for alias in aliases)
    options = [f"-Wl,--defsym={alias}={function}" for alias, function in aliases.items()]
    with temporary_folder(path) as folder:
        exports = (DRIVER / "exports.map").read_text()
        (folder / "exports.map").write_text(exports.replace("global:", exported))
        objects, problem = compiled_once(compiler, _driver(joined.builds), folder)
        stubs, problem = ({}, problem) if problem else stub_libraries(compiler, folder)
        parts |= {f"driver{number}.o": code for number, code in enumerate(objects)} | stubs
        for part, content in parts.items():
            (folder / part).write_bytes(content)
        files = [part for part in parts if not part.endswith(".fatbin")]  # the source has those
        command = [*compiler, "-o", "library.so", *files, *options, *LINK_OPTIONS]
        problem = (
            problem
            or run_compiler(command, folder)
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

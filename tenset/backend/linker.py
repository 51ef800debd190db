"""The system's C compiler, for this machine or another architecture."""

import errno
import functools
import os
import platform
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import tenset.runtime
from tenset.errors import TensetError
from tenset.system.files import NO_ROOM, temporary_folder
from tenset.system.imports import import_quickly

DRIVER = Path(tenset.runtime.__file__).parent / "driver"
C_OPTIONS = ("-std=gnu11", "-O1", "-fPIC", "-pthread")
kept_objects: dict[tuple[str, ...], bytes] = {}  # by the command that made them

Sources = Sequence[tuple[Path, Sequence[str]]]  # each with its own options


def find_compiler(architecture: str, purpose: str) -> list[str]:
    """The command, with the options for our own sources. `purpose` starts a message."""
    if chosen := os.environ.get("CC", "").strip():
        try:
            candidates = [shlex.split(chosen)]
        except ValueError:
            candidates = []
        advice = f"CC={chosen!r} is not a program; correct it or unset it"
    elif architecture == platform.machine():
        candidates = [["cc"], ["gcc"], ["clang"]]
        advice = "none is installed; install gcc or clang, or name one in CC"
    else:
        candidates = [[f"{architecture}-linux-gnu-gcc"]]
        advice = f"none for {architecture} is installed; install {candidates[0][0]} or set CC"
    import_quickly("tvm_ffi")  # not before, as loading and timing a library need nothing of TVM
    from tvm_ffi import libinfo

    headers = DRIVER, libinfo.find_include_path(), libinfo.find_dlpack_include_path()
    for name, *options in candidates:
        if program := shutil.which(name):
            options += [*C_OPTIONS, *(f"-I{at}" for at in headers)]
            return [str(Path(program).absolute()), *options]
    raise TensetError(f"{purpose} needs a C compiler, and {advice}")


def run_compiler(command: Sequence[str | Path], folder: Path) -> str:
    """Its first complaint, if it fails. For lack of room in `folder` it raises OSError."""
    return compiler_output(command, folder)[0]


def compiler_output(command: Sequence[str | Path], folder: Path) -> tuple[str, str]:
    """That, and all that it said."""
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder), "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            process_group=0,  # so that its assembler and linker can be ended with it
        )
    except OSError as error:
        return str(error.strerror), ""
    with process:
        try:
            complaints = os.fsdecode(process.communicate()[1])
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if not process.returncode:
        return "", complaints
    if process.returncode == -signal.SIGXFSZ or "File size limit exceeded" in complaints:
        complaints = os.strerror(errno.EFBIG)
    for number in NO_ROOM:
        if os.strerror(number) in complaints:
            raise OSError(number, os.strerror(number))
    lines = complaints.splitlines() or [f"exit status {process.returncode}"]
    telling = (line for line in lines if "error" in line or "undefined" in line)
    return next(telling, lines[0]).strip(), complaints


def compiled_once(
    compiler: Sequence[str], sources: Sources, folder: Path
) -> tuple[list[bytes], str]:
    """The object code of our own sources, or else the first complaint. A run links
    twice, the first time to see that it can, so the code is kept."""
    commands = [(*compiler, *options, "-c", str(source)) for source, options in sources]
    for command in commands:
        if command not in kept_objects:
            if problem := run_compiler([*command, "-o", "source.o"], folder):
                return [], problem
            try:
                kept_objects[command] = (folder / "source.o").read_bytes()
            except FileNotFoundError:
                return [], "it wrote no ELF library"
    return [kept_objects[command] for command in commands], ""


def linked(architecture: str, purpose: str, arguments: Sequence[str | Path]) -> bytes:
    """A small program or library."""
    return _output_of([*find_compiler(architecture, purpose), *arguments], architecture, purpose)


def kernel_library(architecture: str, object_code: bytes) -> bytes:
    """By the linker itself, which takes a fraction of the compiler driver's time."""
    with temporary_folder("a kernel") as folder:
        (path := folder / "kernel.o").write_bytes(object_code)
        linker = _answer(architecture, "a kernel", "-print-prog-name=ld")
        return _output_of([linker, "-shared", path], architecture, "a kernel")


def _output_of(command: Sequence[str | Path], architecture: str, purpose: str) -> bytes:
    with temporary_folder(purpose) as folder:
        if problem := run_compiler([*command, "-z", "noexecstack", "-o", "out"], folder):
            raise TensetError(
                f"{purpose}: {command[0]} failed ({problem}); "
                f"set CC to a C compiler for {architecture} Linux, with the C library's headers"
            )
        return Path(folder, "out").read_bytes()


def system_root(architecture: str, purpose: str) -> Path:
    """The folder whose `lib` has the C library that the compiler links against."""
    return Path(_answer(architecture, purpose, "-print-file-name=libc.so.6")).resolve().parents[1]


@functools.cache
def _answer(architecture: str, purpose: str, question: str) -> str:
    return ask_compiler(find_compiler(architecture, purpose), question)


def ask_compiler(compiler: Sequence[str], question: str) -> str:
    command = [*compiler, question]
    return os.fsdecode(subprocess.run(command, capture_output=True, check=False).stdout).strip()

"""Load an exported library, and call it with NumPy arrays. This needs nothing of TVM."""

import ctypes
import itertools
import numbers
import os
import platform
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .cores import default_threads, runnable_threads
from .elf import read_elf, read_section
from .errors import TensetError
from .manifest import SECTION, Manifest, parse_manifest
from .paths import path_named
from .ports import bind, conform, describe

MOST_THREADS = 1024
_DAMAGED_WEIGHTS = b"has damaged weights"  # as driver/run.c says it
_load_numbers = itertools.count()


class _Code:
    """A library's file and its loaded code, until the last copy of the `Library` is dropped."""

    def __init__(self, file: BinaryIO) -> None:
        self.functions = _open_code(file)
        unload, handle = ctypes.CDLL(None).dlclose, ctypes.c_void_p(self.functions._handle)
        weakref.finalize(self, unload, handle).atexit = False
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._loaded_state = self._state()

    def content(self) -> bytes | None:
        """Of the very file that was loaded, whatever has its name now. None if it was rewritten."""
        with Path(f"/proc/self/fd/{self._descriptor}").open("rb") as file:  # at its own offset
            content = file.read()
        return content if self._state() == self._loaded_state else None

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class Library:
    """A compiled network. Call it with its inputs, by position or by name, from any thread.

    It returns one array if the network has one output, and otherwise a list of them.
    """

    def __init__(self, path: Path, manifest: Manifest, code: _Code, threads: int) -> None:
        self._path, self._code = path, code
        self.inputs = manifest.inputs
        self.outputs = manifest.outputs
        self.threads = threads
        self._most_threads = runnable_threads(MOST_THREADS)
        self._addresses = ctypes.c_void_p * (len(self.inputs) + len(self.outputs))
        self._call_names = manifest.calls
        self._run = code.functions.tenset_run
        self._run.argtypes = (self._addresses, ctypes.c_int, ctypes.c_void_p)
        self._run.restype = ctypes.c_char_p

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        outputs = self._compute(inputs, named, None)
        return outputs[0] if len(outputs) == 1 else outputs

    def profile(self, /, *inputs: Any, **named: Any) -> list[tuple[str, float]]:
        """The task and the seconds of each kernel call, in one run."""
        seconds = np.zeros(len(self._call_names))
        self._compute(inputs, named, seconds.ctypes.data)
        return list(zip(self._call_names, seconds.tolist(), strict=True))

    def __repr__(self) -> str:
        return f"<tenset library: {describe(self.inputs)} -> {describe(self.outputs)}>"

    def __copy__(self) -> "Library":
        """Nothing in the code changes, and any number of callers may share it."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, _: object) -> "Library":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """The whole file, because its name may lead to another network by the time it is read."""
        if (content := self._code.content()) is None:
            raise TensetError(f"{self._path}: was rewritten since it was loaded; load it again")
        return _from_content, (str(self._path), content, self.threads)

    def _compute(
        self, positional: Sequence[Any], named: Mapping[str, Any], seconds_address: int | None
    ) -> list[np.ndarray]:
        if len(positional) == 1 and isinstance(feed := positional[0], Mapping) and not named:
            positional, named = (), feed
        inputs = list(map(conform, self.inputs, bind(self.inputs, positional, named)))
        outputs = [np.empty(port.shape, port.storage) for port in self.outputs]
        addresses = self._addresses(*[array.ctypes.data for array in inputs + outputs])
        if problem := self._run(addresses, min(self.threads, self._most_threads), seconds_address):
            name = f"{self._path}: " * problem.startswith(_DAMAGED_WEIGHTS)
            raise TensetError(name + problem.decode())
        return outputs


def load(path: str | os.PathLike[str], threads: int | None = None) -> Library:
    """The network in a file that `tenset tune --output` wrote.

    `threads` defaults to the least of physical cores, affinity and cgroup quota.
    """
    path = path_named(path)
    if threads is None:
        threads = min(default_threads(), MOST_THREADS)
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MOST_THREADS:
        raise TensetError(f"cannot run on {threads!r} threads; ask for 1 to {MOST_THREADS}")
    return _load(path, path, int(threads))


def _from_content(name: str, content: bytes, threads: int) -> Library:
    """Pickles name this function."""
    with os.fdopen(os.memfd_create("tenset"), "wb") as file:
        file.write(content)
        file.flush()
        return _load(Path(name), Path(f"/proc/self/fd/{file.fileno()}"), threads)


def _load(path: Path, source: Path, threads: int) -> Library:
    """`path` is for messages."""
    with _opened(path, source) as file:
        manifest, architecture = _read_manifest(file)
        if architecture != platform.machine():
            raise TensetError(
                f"is built for {architecture}, and this CPU is {platform.machine()}; "
                "run it on such a machine, or export it again with this CPU's --target"
            )
        code = _Code(file)
    code.functions.tenset_check_cpu.restype = ctypes.c_char_p
    if problem := code.functions.tenset_check_cpu():
        raise TensetError(f"{path}: {problem.decode()}")
    return Library(path, manifest, code, threads)


def manifest_of(path: Path) -> Manifest:
    """Of a library for any CPU."""
    with _opened(path, path) as file:
        return _read_manifest(file)[0]


@contextmanager
def _opened(path: Path, source: Path) -> Iterator[BinaryIO]:
    try:
        with source.open("rb") as file:
            yield file
    except OSError as error:
        raise TensetError(f"{path}: cannot be read ({error.strerror}); check the path") from error
    except TensetError as error:
        raise TensetError(f"{path}: {error}") from None


def _read_manifest(file: BinaryIO) -> tuple[Manifest, str]:
    """Before any of the file's code runs. The system's loader crashes on a file cut short."""
    try:
        elf = read_elf(file)
        text = read_section(file, elf.section(SECTION))
    except EOFError as error:
        raise TensetError("is cut short; copy or export it again") from error
    except ValueError as error:
        raise TensetError(
            "is not a library that tenset exported; make one with 'tenset tune --output model.so'"
        ) from error
    return parse_manifest(text.rstrip(b"\0")), elf.architecture


def _open_code(file: BinaryIO) -> ctypes.CDLL:
    """The very file that was checked, under a name that no earlier load has had.

    For a name that it knows, dlopen returns the old library, even if the file has been replaced.
    """
    detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_load_numbers):b}")
    name = f"/proc/self/{detour}fd/{file.fileno()}"
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        cause = str(error).replace(f"{name}: ", "")
        raise TensetError(
            f"the system cannot load it ({cause}); export it on this system, "
            "to a disk that allows programs"
        ) from error

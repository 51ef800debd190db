"""Load an exported library, and call it with NumPy arrays. This needs nothing of TVM."""

import ctypes
import numbers
import os
import platform
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .arguments import Signature
from .cores import MOST_THREADS, default_threads, runnable_threads, usable_cores
from .cpus import Placement, checked_cpus, newer_function
from .elf import read_elf, read_section
from .errors import TensetError
from .fixed_calls import FixedCalls
from .gpu_calls import GpuCalls
from .keys import Random
from .manifest import SECTION, Manifest, parse_manifest
from .open_calls import OpenCalls
from .paths import path_named
from .ports import describe
from .state import State

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

Cpus = tuple[int, ...] | None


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

    It returns one array if the network has one output, and otherwise a list of them. With `out=`,
    an array or a list of them, it writes to those.
    """

    def __init__(
        self,
        path: Path,
        manifest: Manifest,
        code: _Code,
        threads: int,
        random: Random,
        cpus: Cpus = None,
    ) -> None:
        self._path, self._code, self._manifest, self._random = path, code, manifest, random
        self.inputs = manifest.inputs
        self.outputs = manifest.outputs
        self.ranges = manifest.ranges
        self.target = manifest.target
        self.threads = threads
        self._cpus, self._placed = cpus, Placement(code.functions, path, cpus)
        self._most_threads = runnable_threads(len(cpus) if cpus else MOST_THREADS)
        self._calls: FixedCalls | OpenCalls = (
            OpenCalls(code.functions, path, manifest, random)
            if manifest.is_open
            else GpuCalls(code, path, manifest)
            if manifest.is_for_gpu
            else FixedCalls(code.functions, path, manifest)
        )
        self._run = self._placed(self._calls.run)
        self._bind = Signature(manifest.inputs, manifest.input_values).bind

    @property
    def cpus(self) -> Cpus:
        """Those that `load` was given, or None."""
        return self._cpus

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        values, out = self._bind(inputs, named)
        outputs = self._run(values, out, self._threads())
        return outputs[0] if len(outputs) == 1 else outputs

    def output_shapes(self, /, *inputs: Any, **named: Any) -> list[tuple[int, ...]]:
        """The shape of each output for these inputs. Where that depends on their values, it runs
        the network, and the next call draws the same random numbers."""
        values = self._bind(inputs, named)[0]
        return self._placed(self._calls.output_shapes)(values, self._threads())

    def profile(self, /, *inputs: Any, **named: Any) -> list[tuple[str, float]]:
        """The task and the seconds of each kernel call, in one run. A loop's turns add up."""
        seconds = np.zeros(len(self._manifest.calls))
        self._run(*self._bind(inputs, named), self._threads(), seconds.ctypes.data)
        return list(zip(self._manifest.calls, seconds.tolist(), strict=True))

    def state(
        self, ties: Mapping[str, str] | None = None, initial: Mapping[str, Any] | None = None
    ) -> State:
        """A new state, in which each output that `ties` names becomes that input of the next step.

        By default each `present...` is tied to its `past...`. `initial` has first values, by input.
        """
        return State(self, ties, initial)

    def _threads(self) -> int:
        return min(self.threads, self._most_threads)

    def _trace(
        self, inputs: Sequence[Any], observe: Callable[[int, int], None], seed: int = 0
    ) -> list[np.ndarray]:
        """A first run of an open network, in which `observe` gets the address and the bytes of each
        kernel's result, and may overwrite it."""
        calls = OpenCalls(self._code.functions, self._path, self._manifest, Random(seed))
        return calls.trace(self._bind(inputs, {})[0], self._threads(), observe)

    def _call_seconds(self, inputs: Sequence[Any], threads: int, simulation: int = 0) -> np.ndarray:
        """In a first run. With the address of a `Simulation`, this thread does every share."""
        seconds, functions = np.zeros(len(self._manifest.calls)), self._code.functions
        self._random.rewind()
        with ExitStack() as stack:
            if simulation:
                simulate = newer_function(functions, "tenset_simulate", self._path, "be simulated")
                stack.callback(simulate, None)
                simulate(simulation)
            self._run(*self._bind(inputs, {}), threads, seconds.ctypes.data)
        return seconds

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
        random = self._random.given_seed, self._random.runs
        return _from_content, (str(self._path), content, self.threads, *random, self._cpus)


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    seed: int | None = None,
    cpus: Iterable[int] | None = None,
    huge_pages: bool = False,
) -> Library:
    """The network in a file that `tenset tune --output` wrote.

    `threads` defaults to the least of physical cores, affinity and cgroup quota. `seed` is for
    random operators that have none of their own, and by default comes from the system. With
    `cpus`, calls run on those CPUs alone, which then stand for the affinity. With `huge_pages`, the
    first call copies the weights to huge pages, which other processes do not share.
    """
    path, cpus = path_named(path), None if cpus is None else checked_cpus(cpus)
    if threads is None:
        threads = min(usable_cores(set(cpus)) if cpus else default_threads(), MOST_THREADS)
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MOST_THREADS:
        raise TensetError(f"cannot run on {threads!r} threads; ask for 1 to {MOST_THREADS}")
    if not isinstance(seed, numbers.Integral | None):
        raise TensetError(f"{seed!r} is not a seed; pass a whole number, or None")
    library = _load(path, path, int(threads), Random(seed), cpus)
    if huge_pages:  # the libraries of earlier releases always do
        getattr(library._code.functions, "tenset_model_use_huge_pages", lambda: None)()
    return library


def _from_content(
    name: str,
    content: bytes,
    threads: int,
    seed: int | None = None,
    runs: int = 0,
    cpus: Cpus = None,
) -> Library:
    """Pickles name this function."""
    # Some builds of Python, such as conda's, have no os.memfd_create.
    libc = ctypes.CDLL(None, use_errno=True)
    if (descriptor := libc.memfd_create(b"tenset", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        source = Path(f"/proc/self/fd/{file.fileno()}")
        return _load(Path(name), source, threads, Random(seed, runs), cpus and checked_cpus(cpus))


def _load(path: Path, source: Path, threads: int, random: Random, cpus: Cpus) -> Library:
    """`path` is for messages."""
    with _opened(path, source) as file:
        builds, architecture = _read_manifest(file)
        if architecture != platform.machine():
            raise TensetError(
                f"is built for {architecture}, and this CPU is {platform.machine()}; "
                "run it on such a machine, or export it again with this CPU's --target"
            )
        code = _Code(file)
    code.functions.tenset_check_cpu.restype = ctypes.c_char_p
    if problem := code.functions.tenset_check_cpu():
        raise TensetError(f"{path}: {problem.decode()}")
    manifest = builds[code.functions.tenset_chosen_build() if builds[1:] else 0]
    return Library(path, manifest, code, threads, random, cpus)


def manifest_of(path: Path) -> Manifest:
    """Of a library for any CPU. Of several builds, the one that asks the least of a CPU."""
    return builds_of(path)[-1]


def builds_of(path: Path) -> Sequence[Manifest]:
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


def _read_manifest(file: BinaryIO) -> tuple[Sequence[Manifest], str]:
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
    The name is random, since each wheel has its own copy of this module.
    """
    number = int.from_bytes(os.urandom(8), "little")
    detour = "".join("./" if bit == "1" else "/" for bit in f"{number:064b}")
    name = f"/proc/self/{detour}fd/{file.fileno()}"
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        cause = str(error).replace(f"{name}: ", "")
        raise TensetError(
            f"the system cannot load it ({cause}); export it on this system, "
            "to a disk that allows programs"
        ) from error

"""Compile a function for this CPU at its first call, and keep the code for later processes."""

import ctypes
import functools
import hashlib
import importlib.util
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from tenset.errors import TensetError
from tenset.learning.features.compiler.translate import ENTRY, translate
from tenset.learning.features.compiler.values import Array, Fields, Scalar
from tenset.system.files import cache_folder, replacing

_DIGEST_BYTES = 32


class Compiled:
    """A function that returns nothing. Every call must give it the types that the first did."""

    def __init__(self, function: Any) -> None:
        self._function, self._lock = function, threading.Lock()
        self._code: Callable[[bytes], None] | None = None

    def __call__(self, *arguments: Any) -> None:
        words: list[bytes] = []
        layout = _laid_out(arguments, words)
        with self._lock:
            if not self._code:
                self._layout, self._code = layout, _loaded(object_code(self._function, layout))
        if layout != self._layout:
            raise TypeError(f"{self._function.__name__} was compiled for other types")
        self._code(b"".join(words))


def _laid_out(value: Any, words: list[bytes]) -> Any:
    """Its part of the frame, whose words this appends."""
    first = len(words)
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise TypeError("an array is not contiguous")
        words += [struct.pack("q", each) for each in (value.ctypes.data, *value.shape)]
        return Array(first, value.dtype, value.ndim)
    if isinstance(value, tuple):
        return Fields(getattr(value, "_fields", ()), tuple([_laid_out(x, words) for x in value]))
    words.append(struct.pack("d" if isinstance(value, float) else "q", value))
    return Scalar(first, isinstance(value, float))


def object_code(function: FunctionType, layout: Fields) -> bytes:
    """A kept file starts with a digest of its code and of all that went into it. So one that is
    stale or damaged is only made again."""
    reached, numbers = _reached(function)
    files = {each.__code__.co_filename for each in reached}
    files.update(map(str, Path(__file__).parent.glob("*.py")))
    sources = {file: Path(file).read_bytes() for file in sorted(files)}
    cpu = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    recipe = repr((sorted(sources.values()), numbers, layout, cpu, llvmlite.__version__)).encode()

    def digest(code: bytes) -> bytes:
        return hashlib.sha256(recipe + code).digest()

    paths = [*_cache_paths(function, cpu[0])]
    for path in paths:
        with suppress(OSError):
            content = path.read_bytes()
            if content[:_DIGEST_BYTES] == digest(code := content[_DIGEST_BYTES:]):
                return code
    code = _optimized(translate(function, layout, sources), *cpu)
    _keep(digest(code) + code, paths)
    return code


def _reached(entry: FunctionType) -> tuple[list[FunctionType], list[tuple[str, float]]]:
    """The functions that it may call, and the modules' numbers that they read."""
    functions, numbers = [entry], []
    for function in functions:
        for name in function.__code__.co_names:
            found = function.__globals__.get(name)
            if isinstance(found, FunctionType) and found not in functions:
                functions.append(found)
            elif isinstance(found, int | float):
                numbers.append((name, found))
    return functions, numbers


def _cache_paths(function: FunctionType, cpu: str) -> Iterator[Path]:
    """Beside Python's own compiled files, and for a read-only install in the user's cache."""
    source, name = function.__code__.co_filename, f"{function.__name__}.{cpu}.code"
    yield Path(importlib.util.cache_from_source(source)).with_name(name)
    with suppress(RuntimeError):  # a user may have no home
        yield cache_folder() / name


def _keep(content: bytes, paths: Sequence[Path]) -> None:
    """In the first that takes it. If none does, the next process compiles it again."""
    for path in paths:
        with suppress(OSError, TensetError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(content)
            return


@functools.cache
def _prepare() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)


def _optimized(text: str, cpu: str, features: str) -> bytes:
    """Its loops are short, so unrolling and vectorizing them would only take time."""
    _prepare()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu, features, opt=1, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _loaded(code: bytes) -> Callable[[bytes], None]:
    _prepare()
    linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    symbols = library.export_symbol(ENTRY).link(linker, ENTRY)
    address = symbols[ENTRY]
    symbols.detach()  # it stays for as long as the process does
    linker.detach()
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)

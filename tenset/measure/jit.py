"""Run kernels and whole networks in this process, through LLVM's JIT linker."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from tenset.backend.executable import ANNOUNCE, Call, Executable, Kernel, Place
from tenset.errors import TensetError
from tenset.measure.threads import (
    CONTEXT_FUNCTIONS,
    context_function,
    ensure_threads_configured,
    pool_function,
)
from tenset.runtime.library import load
from tenset.runtime.ports import bind, conform
from tenset.system.files import temporary_folder
from tenset.system.memory import allocate


@functools.cache
def _prepare_linking() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for library in ("libm.so.6", "libgcc_s.so.1"):  # the second converts to and from float16
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _unload(symbols: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
    """In this order, which the garbage collector would not keep."""
    symbols.close()
    linker.close()


class _Code:
    """One kernel's machine code, until this is dropped.

    Each has a linker of its own, because a linker never forgets the name of a library.
    """

    def __init__(self, kernel: Kernel) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(kernel.object_code).add_current_process()
        context = [name for name in CONTEXT_FUNCTIONS if f"__{name}".encode() in kernel.object_code]
        for symbol in (kernel.symbol, *(f"__{name}" for name in context)):
            builder.export_symbol(symbol)
        if announce := pool_function(ANNOUNCE):
            builder.import_symbol(ANNOUNCE, announce)
        else:  # TVM's pool has no use for it
            builder.add_ir(f"define i32 @{ANNOUNCE}(i64, double) {{ ret i32 0 }}")
        _prepare_linking()
        linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        try:
            symbols = builder.link(linker, "kernel")
        except RuntimeError as error:
            raise TensetError(f"kernel {kernel.symbol} cannot be loaded: {error}") from error
        weakref.finalize(self, _unload, symbols, linker).atexit = False
        for name in context:
            pointer = ctypes.c_void_p.from_address(symbols[f"__{name}"])
            pointer.value = context_function(name)
        self.address: int = symbols[kernel.symbol]

    def function(self, arguments: int) -> Callable[..., int]:
        """Valid only while this object lives."""
        return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * arguments)(self.address)


def load_kernel(kernel: Kernel) -> Callable[..., int]:
    """A function of the addresses of the kernel's arguments and scratch, which returns 0.

    It runs on the threads that `configure_threads` gave the calling thread.
    """
    ensure_threads_configured()
    code = _Code(kernel)
    function_of = functools.cache(code.function)
    return lambda *addresses: function_of(len(addresses))(*addresses)


class InProcessNetwork:
    """Takes a sequence of the inputs, and returns a list of the outputs. One run at a time.

    It is the twin of runtime/driver/run.c that needs no C compiler.
    """

    def __init__(self, executable: Executable) -> None:
        self._inputs, self._outputs = executable.inputs, executable.outputs
        self._lock = threading.Lock()
        self._memory = {
            "weights": allocate(executable.weights_bytes),
            "arena": allocate(executable.arena_bytes),
        }
        for offset, array in executable.weights:
            self._memory["weights"][offset : offset + array.nbytes] = array.ravel().view(np.uint8)
        # Every call that touches a port shares its pointer, so a run sets each only once.
        self._ports = {
            "input": [ctypes.c_void_p() for _ in self._inputs],
            "output": [ctypes.c_void_p() for _ in self._outputs],
        }
        kernels = {call.kernel for call in executable.calls}
        self._code = {kernel: _Code(kernel) for kernel in kernels}
        self._calls = [self._prepare(call) for call in executable.calls]

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._run(inputs, None)

    def trace(
        self, inputs: Sequence[np.ndarray], likes: Sequence[tuple[tuple[int, ...], str]]
    ) -> list[np.ndarray]:
        """The result of each call, whose shape and type `likes` has."""
        results = [np.empty(*like) for like in likes]
        waiting = iter(results)

        def keep(address: int) -> None:
            ctypes.memmove((result := next(waiting)).ctypes.data, address, result.nbytes)

        self._run(inputs, keep)
        return results

    def _pointer(self, place: Place) -> ctypes.c_void_p:
        if place.area in self._ports:
            return self._ports[place.area][place.at]
        return ctypes.c_void_p(self._memory[place.area].ctypes.data + place.at)

    def _prepare(self, call: Call) -> tuple[Callable[..., int], tuple[Any, ...], str, str]:
        function = self._code[call.kernel].function(len(call.places))
        return function, tuple(map(self._pointer, call.places)), call.name, call.error

    def _run(
        self, inputs: Sequence[np.ndarray], after_call: Callable[[int], None] | None
    ) -> list[np.ndarray]:
        """`after_call` gets the address of each call's result."""
        ensure_threads_configured()
        inputs = list(map(conform, self._inputs, bind(self._inputs, inputs, {})))
        outputs = [np.empty(port.shape, port.storage) for port in self._outputs]
        with self._lock:
            pointers = self._ports["input"] + self._ports["output"]
            for pointer, array in zip(pointers, [*inputs, *outputs], strict=True):
                pointer.value = array.ctypes.data
            for function, arguments, name, error in self._calls:
                if function(*arguments):
                    raise TensetError(f"the kernel of {name} failed")
                if error and ctypes.c_int32.from_address(arguments[-2].value).value:
                    raise TensetError(error)
                if after_call:
                    after_call(arguments[-2].value)
        return outputs


class LoadedNetwork:
    """The same for an open network, which only the driver in C can run. Its seed is 0."""

    def __init__(self, executable: Executable) -> None:
        from tenset.backend.export import export  # which loads tvm-ffi

        with temporary_folder("the network") as folder:
            export(executable, folder / "network.so")
            self.library = load(folder / "network.so", seed=0)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.library.threads = ensure_threads_configured()
        outputs = self.library(*inputs)
        return outputs if isinstance(outputs, list) else [outputs]

    def observe(
        self, inputs: Sequence[np.ndarray], after_call: Callable[[int, int], None], seed: int = 0
    ) -> list[np.ndarray]:
        """A first run. `after_call` gets the address and the bytes of each result that the
        `Interpreter` visits, and may overwrite it."""
        self.library.threads = ensure_threads_configured()
        return self.library._trace(inputs, after_call, seed)

    def trace(
        self, inputs: Sequence[np.ndarray], likes: Sequence[tuple[tuple[int, ...], str]]
    ) -> list[np.ndarray]:
        """The results of the first calls, whose shapes and types `likes` has."""
        results = [np.zeros(*like) for like in likes]
        waiting = iter(results)

        def keep(address: int, nbytes: int) -> None:
            if (result := next(waiting, None)) is not None:
                ctypes.memmove(result.ctypes.data, address, min(nbytes, result.nbytes))

        self.observe(inputs, keep)
        return results


def run_in_process(executable: Executable) -> InProcessNetwork | LoadedNetwork:
    return LoadedNetwork(executable) if executable.script else InProcessNetwork(executable)

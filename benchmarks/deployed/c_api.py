"""model.h through ctypes, as a binding for any other language would call it."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

Status = IntEnum("Status", "OK BAD_INPUT NO_MEMORY CANCELLED BUSY UNUSABLE", start=0)


class Port(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("name", "type_name")),
        *((name, c_int32) for name in ("type", "element_bytes", "rank")),
        ("shape", POINTER(c_int64)),
        ("axis_names", POINTER(c_char_p)),
        *((name, POINTER(c_int64)) for name in ("least", "most")),
    )


class Tensor(ctypes.Structure):
    _fields_ = ("type", c_int32), ("rank", c_int32), ("shape", POINTER(c_int64)), ("data", c_void_p)

    @staticmethod
    def of(array: np.ndarray | None) -> "Tensor":
        """The array must outlive it."""
        if array is None:
            return Tensor()
        shape = (c_int64 * array.ndim)(*array.shape)
        return Tensor(np_dtype_to_tensor_dtype(array.dtype), array.ndim, shape, array.ctypes.data)

    def copy(self) -> np.ndarray | None:
        if not self.data:
            return None
        array = np.empty(self.shape[: self.rank], tensor_dtype_to_np_dtype(self.type))
        ctypes.memmove(array.ctypes.data, self.data, array.nbytes)
        return array


class CallError(Exception):
    def __init__(self, status: Status, text: str) -> None:
        super().__init__(f"{status.name}: {text}")
        self.status = status


_RESULTS = {
    "input": POINTER(Port),
    "output": POINTER(Port),
    "manifest": c_char_p,
    "last_error": c_char_p,
    "memory_bytes": c_size_t,
}


class Context:
    def __init__(self, path: Path, threads: int = 0) -> None:
        self._library, self.handle = ctypes.CDLL(str(path)), c_void_p()
        self._checked(self.function("new_context")(threads, byref(self.handle)))

    def function(self, name: str) -> Any:
        function = getattr(self._library, f"tenset_model_{name}")
        function.restype = _RESULTS.get(name, ctypes.c_int)
        return function

    def call(self, name: str, *arguments: Any) -> None:
        """One that takes the context, and returns a status."""
        words = [x.encode() if isinstance(x, str) else x for x in arguments]
        words = [c_uint64(x) if isinstance(x, int) else x for x in words]
        self._checked(self.function(name)(self.handle, *words))

    def run_tensors(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = (Tensor * self.function("output_count")())()
        self.call("run", (Tensor * len(inputs))(*inputs), len(inputs), outputs, len(outputs))
        return list(outputs)

    def run(self, *inputs: np.ndarray | None) -> list[np.ndarray | None]:
        return [output.copy() for output in self.run_tensors([*map(Tensor.of, inputs)])]

    def state(self, name: str) -> np.ndarray | None:
        self.call("get_state", name, byref(value := Tensor()))
        return value.copy()

    def cancel(self) -> bool:
        return bool(self.function("cancel_run")(self.handle))

    @property
    def memory_bytes(self) -> int:
        return self.function("memory_bytes")(self.handle)

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, *_: object) -> None:
        self.function("free_context")(self.handle)

    def _checked(self, status: int) -> None:
        if status:
            raise CallError(Status(status), self.function("last_error")(self.handle).decode())

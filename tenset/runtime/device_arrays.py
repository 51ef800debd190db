"""Arrays in a GPU's memory: other libraries', through DLPack, and those that a call gives back."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .errors import TensetError
from .ports import Port

CUDA, _CUDA_MANAGED = 2, 13  # DLPack's kinds of device
_DEFAULT_STREAM = 1  # as DLPack numbers CUDA's legacy one, for which a run waits
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_SPARES = 4  # of each size


class _Tensor(ctypes.Structure):
    """DLTensor, with which a capsule starts."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_pointer_in(capsule, b"dltensor"))


class Located(NamedTuple):
    address: int
    nbytes: int
    owner: Any  # which keeps the memory


def is_on_gpu(value: Any) -> bool:
    has_device = not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__")
    return has_device and value.__dlpack_device__()[0] in (CUDA, _CUDA_MANAGED)


def located(port: Port, value: Any, name: str) -> Located:
    """`name` is for messages. The capsule stays unused, so it frees itself."""
    try:
        capsule = value.__dlpack__(stream=_DEFAULT_STREAM)
    except (BufferError, RuntimeError) as error:
        raise TensetError(f"{name} cannot be shared ({' '.join(str(error).split())})") from error
    tensor = _tensor_in(capsule)
    shape, kind = tuple(tensor.shape[: tensor.rank]), _KINDS.get(tensor.code, "type")
    dtype = kind if kind == "bool" else f"{kind}{tensor.bits}"
    if tensor.device_id and tensor.device_type == CUDA:
        raise TensetError(
            f"{name} is on GPU {tensor.device_id}, and the library runs on the first visible one; "
            "move it, or set CUDA_VISIBLE_DEVICES"
        )
    if (dtype, shape) != (port.dtype, port.shape):
        raise TensetError(f"{name} is {dtype}{list(shape)}; pass {port.dtype}{list(port.shape)}")
    strides = enumerate(tensor.strides[: tensor.rank] if tensor.strides and all(shape) else ())
    if any(shape[at] > 1 and step != math.prod(shape[at + 1 :]) for at, step in strides):
        raise TensetError(f"{name} is not contiguous; pass a contiguous copy")
    return Located(tensor.data + tensor.byte_offset, _bytes_of(port), capsule)


def _bytes_of(port: Port) -> int:
    return math.prod(port.shape) * port.storage.itemsize


class DeviceMemory:
    """A library's. Freeing would take longer than many networks, so a few blocks are kept."""

    def __init__(self, code: Any) -> None:
        """`code` has the library's `functions`, and keeps them loaded."""
        self._code = code
        self._spares: dict[int, list[int]] = defaultdict(list)
        weakref.finalize(self, _free_all, code, self._spares).atexit = False

    def call(self, name: str, *arguments: Any) -> None:
        if problem := _function(self._code, name)(*arguments):
            raise TensetError(problem.decode(errors="replace"))

    def take(self, nbytes: int) -> int:
        try:
            spare = self._spares[nbytes].pop()
        except IndexError:
            self.call("allocate", ctypes.byref(made := ctypes.c_uint64()), ctypes.c_size_t(nbytes))
            return made.value
        self.call("wait")  # its last reader may have had a stream of its own
        return spare

    def give_back(self, address: int, nbytes: int) -> None:
        if len(self._spares[nbytes]) < _SPARES:
            self._spares[nbytes].append(address)
        else:
            _free_all(self._code, {nbytes: [address]})


def _function(code: Any, name: str) -> Callable[..., bytes | None]:
    function = getattr(code.functions, f"tenset_device_{name}")
    function.restype = ctypes.c_char_p
    return function


def _free_all(code: Any, spares: dict[int, list[int]]) -> None:
    for address in (each for own in spares.values() for each in own):
        _function(code, "free")(ctypes.c_uint64(address))


class _Block:
    """It looks like host memory, so that NumPy makes its capsules and counts their references."""

    def __init__(self, memory: DeviceMemory, port: Port) -> None:
        self.address = memory.take(nbytes := _bytes_of(port))
        weakref.finalize(self, memory.give_back, self.address, nbytes).atexit = False
        layout = {"shape": port.shape, "typestr": port.storage.str, "version": 3}
        self.__array_interface__ = layout | {"data": (self.address, False)}


class DeviceArray:
    """An output that stayed on the GPU. `torch.from_dlpack` and its like take it with no copy."""

    def __init__(self, memory: DeviceMemory, port: Port) -> None:
        self._memory, self._block = memory, _Block(memory, port)
        self.shape, self.dtype = port.shape, port.storage

    def numpy(self) -> np.ndarray:
        """A copy in the host's memory."""
        array = np.empty(self.shape, self.dtype)
        words = array.ctypes.data, self._block.address, array.nbytes
        self._memory.call("copy", *map(ctypes.c_uint64, words))
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on the GPU cannot be viewed from the host; allow a copy")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: Any = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """No stream need wait, since the call that wrote it has ended."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("it is shared as it is, on the GPU; for a copy, call its numpy()")
        capsule = np.asarray(self._block).__dlpack__()
        _tensor_in(capsule).device_type = CUDA
        return capsule

    def __reduce__(self) -> Any:
        return self.numpy().__reduce__()

    def __repr__(self) -> str:
        return f"<tenset array on the GPU: {self.dtype}{list(self.shape)}>"

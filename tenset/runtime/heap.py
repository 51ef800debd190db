"""Memory from the C library's heap, which passes between Python and a library's driver."""

import ctypes
from collections.abc import Callable

import numpy as np

from .errors import TensetError

_libc = ctypes.CDLL(None)
free, _allocate = _libc.free, _libc.aligned_alloc
free.argtypes, free.restype = (ctypes.c_void_p,), None
_allocate.argtypes, _allocate.restype = (ctypes.c_size_t, ctypes.c_size_t), ctypes.c_void_p


def copy_to_heap(array: np.ndarray) -> int:
    """The address, which is then the caller's to free. The array is contiguous."""
    if not (address := _allocate(64, array.nbytes // 64 * 64 + 64)):
        raise TensetError(f"there is no memory for a state of {array.nbytes:,} bytes; free some")
    ctypes.memmove(address, array.ctypes.data, array.nbytes)
    return address


class _Borrowed:
    def __init__(self, address: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.address = address
        self.__array_interface__ = {
            "data": (address, False),
            "shape": shape,
            "typestr": dtype.str,
            "version": 3,
        }


class _Owned(_Borrowed):
    release: Callable[[int], None]  # its own, as the module's names may be gone at exit

    def __del__(self) -> None:
        self.release(self.address)


def view_of(address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.asarray(_Borrowed(address, shape, dtype))


def adopted(
    address: int, shape: tuple[int, ...], dtype: np.dtype, release: Callable[[int], None] = free
) -> np.ndarray:
    """An array that releases the address when it and its views are gone."""
    owner = _Owned(address, shape, dtype)
    owner.release = release
    return np.asarray(owner)

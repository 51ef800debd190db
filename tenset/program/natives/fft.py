"""The twin of fft.c, which says what the arguments are."""

from collections.abc import Sequence

import numpy as np

SCRATCH_PER_POINT = 22  # float64s
Arrays = Sequence[np.ndarray]


def _transform(x: np.ndarray, length: int, inverse: int, onesided: int) -> np.ndarray:
    """Along the last axis but one. The last has a real part, and perhaps an imaginary one."""
    lines = np.zeros((*x.shape[:-2], length, 2))
    lines[..., : x.shape[-2], : x.shape[-1]] = x[..., :length, :]
    signal = lines.view(np.complex128)
    if inverse and onesided:
        return np.fft.irfft(signal, length, -2)
    result = (np.fft.ifft if inverse else np.fft.fft)(signal, axis=-2)
    kept = result[..., : length // 2 + 1 if onesided else length, :]
    return np.concatenate([kept.real, kept.imag], -1)


def fft(inputs: Arrays, outputs: Arrays, numbers: Sequence[int], _: Sequence[float]) -> int:
    with np.errstate(all="ignore"):
        outputs[0][...] = _transform(inputs[0], *numbers[4:])
    return 0

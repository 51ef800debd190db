"""Fourier transforms, and the mel filters. ONNX's own functions define the windows."""

import math

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.facts import decided, require, require_at_least, require_equal
from tenset.frontend.ports import dtype_name
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.elementwise import add, convert, div, less, mul, select, sub
from tenset.frontend.translate.matmul import matmul
from tenset.frontend.translate.natives import call
from tenset.frontend.translate.site import Site, Translator, from_front
from tenset.program.dtype import FLOAT64, DType
from tenset.program.expression import Expression, apply, cast
from tenset.program.index import Index
from tenset.program.natives.elements import type_number
from tenset.program.natives.fft import SCRATCH_PER_POINT
from tenset.program.size import at_most, is_open

# Up to here a matmul, which is vectorized and threaded, is faster than an FFT.
_LONGEST_PRODUCT = 512


def _basis(given: int, kept: int, length: int, inverse: int, onesided: int) -> np.ndarray:
    """As [given, 2, kept, 2]. sin(pi) keeps its rounding error: vocoders divide a flat frame's
    imaginary parts by its real ones, and count on never meeting 0 / 0."""
    places = np.arange(given)[:, None]
    waves = np.exp((2j if inverse else -2j) * np.pi * (places * np.arange(kept)) / length)
    if inverse:  # a bin of half a spectrum stands for its mirror image too
        waves *= (1 + onesided * (2 * places % length != 0)) / length
    both = np.stack([waves, 1j * waves], 1)
    return np.stack([both.real, both.imag], -1)


def _transformed(builder: Builder, x: Tensor, length: int, inverse: int, onesided: int) -> Tensor:
    """Along the last axis but one. The last has a real part, and perhaps an imaginary one."""
    require(x.dtype.is_float, f"its input is {x.dtype}")
    require_at_least(length, 1, f"its length is {length}")
    parts = decided(x.shape[-1], range(1, 3), f"{list(x.shape)} is neither real nor complex")
    half, outer = length // 2 + 1, x.shape[:-2]
    line = (length, 1) if inverse and onesided else (half if onesided else length, 2)
    if not is_open(length, x.shape[-2]) and length <= _LONGEST_PRODUCT and x.size:
        given = min(x.shape[-2], half if inverse and onesided else length)
        basis = _basis(given, line[0], length, inverse, onesided)[:, :parts, :, : line[1]]
        rows = x.part(x.rank - 2, 0, given).reshape((math.prod(outer), given * parts))
        result = matmul(builder, rows, builder.constant(basis.reshape(given * parts, -1), x.dtype))
        return result.reshape(outer + line)
    return call(
        builder,
        "fft",
        [x],
        [(outer + line, x.dtype), ((SCRATCH_PER_POINT * length,), FLOAT64)],
        [type_number(x.dtype), math.prod(outer), x.shape[-2], parts, length, inverse, onesided],
    )[0]


def _dft(site: Site) -> Tensor:
    x = site[0]
    inverse, onesided = (int(bool(site.attribute(name, 0))) for name in ("inverse", "onesided"))
    axis = site.attribute("axis", 1) if site.opset < 20 else site.numbers(2, "axis", [-2])[0]
    axis = from_front(axis, x.rank)
    require(axis < x.rank - 1, "its axis is that of the real and imaginary parts")
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    (length,) = site.numbers(1, "dft_length", [usual])
    order = (*put(range(x.rank - 1), axis), axis, x.rank - 1)
    result = _transformed(site.builder, x.transpose(order), length, inverse, onesided)
    return result.transpose([order.index(each) for each in range(x.rank)])


def _stft(site: Site) -> Tensor:
    signal, window, (step,) = site[0], site.optional(2), site.numbers(1, "frame_step")
    signal = signal.reshape((*signal.shape, 1)) if signal.rank == 2 else signal
    require(signal.rank == 3, f"its signal is {list(signal.shape)}")
    batch, samples, parts = signal.shape
    (length,) = site.numbers(3, "frame_length", [window.size if window else samples])
    require_at_least(step, 1, f"its frame_step is {step}")
    require(at_most(length, samples), f"{samples} samples are fewer than a frame of {length}")
    if window:
        require_equal(window.size, length, f"its window has {window.size} samples, not {length}")
    frames = signal.view(
        (batch, (samples - length) // step + 1, length, parts),
        lambda b, frame, at, part: (b, frame * step + at, part),
    )
    if window:
        frames = site.builder.map("window", mul, frames, window.reshape((length, 1)))
    return _transformed(site.builder, frames, length, 0, int(bool(site.attribute("onesided", 1))))


def _mel_weight_matrix(site: Site) -> Tensor:
    builder = site.builder
    (bands,), (length,) = site.numbers(0, "num_mel_bins"), site.numbers(1, "dft_length")
    rate, lowest, highest = (cast(x.reshape(())(), FLOAT64) for x in site.tensors[2:])

    def edge(number: Index) -> Expression:
        """The frequency's bin. Mels are a multiple of this logarithm, and any multiple will do."""
        low, high = (apply("log1p", div(hertz, 700)) for hertz in (lowest, highest))
        hertz = mul(apply("expm1", add(low, mul(div(sub(high, low), bands + 2), number))), 700)
        return apply("floor", div(mul(hertz, length + 1), rate))

    edges = builder.compute("edges", (bands + 2,), edge)

    def element(row: Index, band: Index) -> Expression:
        at, (left, centre, right) = cast(row, FLOAT64), (edges(band + n) for n in range(3))
        rising = select(less(left, at), div(sub(at, left), sub(centre, left)), 0)
        falling = select(less(at, right), div(sub(right, at), sub(right, centre)), 0)
        return select(less(at, centre), rising, select(less(centre, at), falling, 1))

    weights = builder.compute("mel", (length // 2 + 1, bands), element)
    return convert(builder, weights, DType(dtype_name(site.attribute("output_datatype", 1))))


TRANSLATORS: dict[str, Translator] = {
    "DFT": _dft,
    "MelWeightMatrix": _mel_weight_matrix,
    "STFT": _stft,
}

"""Resize and Upsample, one axis at a time, from tables of positions and shares."""

import math
from functools import reduce

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.tensor import MAX_ELEMENTS, Tensor, put
from tenset.frontend.translate.elementwise import add, clamp, mul
from tenset.frontend.translate.gather import take
from tenset.frontend.translate.site import Site, Translator, from_front
from tenset.program.dtype import FLOAT32, FLOAT64, INT32
from tenset.program.expression import Expression, apply, cast
from tenset.program.index import Index


def _resize(site: Site) -> Tensor:
    x, mode = site[0], site.attribute("mode", "nearest")
    dtype = x.dtype
    if is_rounded := mode != "nearest" and not dtype.is_float:
        if not dtype.is_integer or dtype.bits > 32:
            raise ValueError(f"it interpolates {dtype}")
        x = site.builder.map("cast", lambda v: cast(v, FLOAT32 if dtype.bits < 16 else FLOAT64), x)
    for axis, (length, scale) in _targets(site).items():
        if not 0 < length * x.size // x.shape[axis] <= MAX_ELEMENTS:
            raise ValueError(f"an axis would have a length of {length}")
        if length != x.shape[axis] or scale != 1:
            at = _coordinates(site, x.shape[axis], length, np.float32(scale))
            x = (_nearest if mode == "nearest" else _interpolate)(site, x, axis, at, scale)
    if not is_rounded:
        return x
    return site.builder.map(
        "cast", lambda v: cast(clamp(apply("round", v), *dtype.range), dtype), x
    )


def _targets(site: Site) -> dict[int, tuple[int, float]]:
    """The new length and the scale of each axis."""
    x = site[0]
    axes = [from_front(axis, x.rank) for axis in site.attribute("axes", range(x.rank))]
    lengths = [x.shape[axis] for axis in axes]
    if sizes := site.numbers(3, "sizes", None):
        scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
        if (policy := site.attribute("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
            sizes = [math.floor(scales[0] * length + 0.5) for length in lengths]
    else:
        scales = site.numbers(2 if site.opset >= 11 else 1, "scales")
        sizes = [
            int(np.float32(scale) * length) for scale, length in zip(scales, lengths, strict=True)
        ]
    return dict(zip(axes, zip(sizes, scales, strict=True), strict=True))


def _coordinates(site: Site, old: int, new: int, scale: np.float32) -> np.ndarray:
    """Where each output lies in the input. In float32, so that ties fall as in ONNX Runtime."""
    at = np.arange(new, dtype=np.float32)
    default = "half_pixel" if site.opset >= 11 else "asymmetric"
    match mode := site.attribute("coordinate_transformation_mode", default):
        case "half_pixel":
            return (at + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (at + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (at + 0.5) / scale - 0.5 if new > 1 else at
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "align_corners":
            return at * (old - 1) / max(new - 1, 1)
        case "asymmetric":
            return at / scale
    raise ValueError(f"its coordinates are {mode}")


def _nearest(site: Site, x: Tensor, axis: int, at: np.ndarray, scale: float) -> Tensor:
    old_rule = "floor" if scale >= 1 else "ceil"
    rule = site.attribute("nearest_mode", "round_prefer_floor" if site.opset >= 11 else old_rule)
    if rule.startswith("round"):  # a tie stays one, whichever way the division rounded
        at = np.where(np.abs(at - np.floor(at) - 0.5) < 1e-6, np.floor(at) + 0.5, at)
    rounded = {
        "round_prefer_floor": np.ceil(at - 0.5),
        "round_prefer_ceil": np.floor(at + 0.5),
        "floor": np.floor(at),
        "ceil": np.ceil(at),
    }[rule]
    table = np.clip(rounded, 0, x.shape[axis] - 1).astype(np.int32)
    repeats = max(len(at) // x.shape[axis], 1)
    if np.array_equal(table, np.arange(len(at)) // repeats):
        return x.view(put(x.shape, axis, len(at)), lambda *i: put(i, axis, i[axis] // repeats))
    return take(site.builder, x, site.builder.constant(table), axis)


def _interpolate(site: Site, x: Tensor, axis: int, at: np.ndarray, scale: float) -> Tensor:
    cubic = site.attribute("mode") == "cubic"
    width = 1 / min(scale, 1) if site.attribute("antialias", 0) else 1
    radius = math.ceil((2 if cubic else 1) * width)
    places = np.floor(at)[:, None] + np.arange(1 - radius, radius + 1)
    distance = np.abs(places - at[:, None]) / width
    if cubic:
        a = site.attribute("cubic_coeff_a", -0.75)
        shares = np.select(
            [distance <= 1, distance < 2],
            [np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)],
        )
    else:
        shares = np.maximum(1 - distance, 0)
    inside = np.clip(places, 0, x.shape[axis] - 1)
    if site.attribute("exclude_outside", 0):
        shares *= inside == places
    if width > 1:  # a tap of no share would bring in a NaN from outside the filter
        inside = np.where(
            shares == 0, np.take_along_axis(inside, shares.argmax(1)[:, None], 1), inside
        )
    return _blend(site.builder, x, axis, inside, shares / shares.sum(1, keepdims=True))


def _blend(
    builder: Builder, x: Tensor, axis: int, places: np.ndarray, shares: np.ndarray
) -> Tensor:
    x, (length, taps) = builder.dense(x), places.shape
    place, share = builder.constant(places, INT32), builder.constant(shares, x.dtype)

    def term(*at: Index) -> Expression:
        return mul(x(*put(at[:-1], axis, place(at[axis], at[-1]))), share(at[axis], at[-1]))

    shape = put(x.shape, axis, length)
    if taps > 4:
        return builder.compute("resize", shape, term, x.order, (taps,), kind="window")
    return builder.compute(
        "resize",
        shape,
        lambda *at: reduce(add, (term(*at, Index(tap)) for tap in range(taps))),
        x.order,
    )


TRANSLATORS: dict[str, Translator] = {"Resize": _resize, "Upsample": _resize}

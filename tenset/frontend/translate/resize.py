"""Resize and Upsample, from small tables of positions and shares for each axis.

The tables are stages: constants where the sizes and scales are, and else kernels of their own.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.facts import require_equal
from tenset.frontend.tensor import Tensor, of_size, put
from tenset.frontend.translate.elementwise import (
    absolute,
    add,
    clamp,
    div,
    less,
    maximum,
    minimum,
    mul,
    select,
    sub,
)
from tenset.frontend.translate.gather import take
from tenset.frontend.translate.resize_axes import (
    Stretch,
    coordinate,
    coordinate_mode,
    real,
    stretches_of,
)
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import FLOAT32, FLOAT64, INT32
from tenset.program.expression import Expression, Operand, all_of, apply, cast
from tenset.program.index import Index
from tenset.program.size import ceil_divide, greatest, is_open

_SAMPLE_LENGTH = 5  # on which a rule shows whether it only repeats each element


def _resize(site: Site) -> Tensor:
    builder, x, mode = site.builder, site[0], site.attribute("mode", "nearest")
    dtype, stretches = x.dtype, stretches_of(site)
    shape = [stretches[a].new if a in stretches else size for a, size in enumerate(x.shape)]
    if not x.size or 0 in shape:
        return builder.constant(0, dtype).broadcast(tuple(shape))
    if mode == "nearest":
        return _extrapolated(site, _nearest(site, x, stretches), stretches)
    if not dtype.is_float:
        if not dtype.is_integer or dtype.bits > 32:
            raise ValueError(f"it interpolates {dtype}")
        x = builder.map("cast", lambda v: cast(v, FLOAT32 if dtype.bits < 16 else FLOAT64), x)
    for axis, stretch in stretches.items():
        x = _interpolate(site, x, axis, stretch)
    x = _extrapolated(site, x, stretches)
    if dtype.is_float:
        return x
    return builder.map("cast", lambda v: cast(clamp(apply("round", v), *dtype.range), dtype), x)


def _extrapolated(site: Site, x: Tensor, stretches: dict[int, Stretch]) -> Tensor:
    """A crop may reach beyond the input."""
    if coordinate_mode(site) != "tf_crop_and_resize":
        return x
    fill = site.builder.constant(site.attribute("extrapolation_value", 0.0), x.dtype)

    def element(*at: Index) -> Expression:
        tests = []
        for axis, stretch in stretches.items():
            place = coordinate(site, stretch, at[axis])
            tests += [apply("le", 0, place), apply("le", place, real(stretch.old - 1))]
        return select(all_of(*tests), x(*at), fill())

    return site.builder.compute("cropped", x.shape, element, x.order)


def _inside(place: Expression, stretch: Stretch) -> Expression:
    return clamp(cast(place, INT32), 0, stretch.old - 1)


def _floor(value: Expression) -> Expression:
    return apply("floor", value)


def _nearest(site: Site, x: Tensor, stretches: dict[int, Stretch]) -> Tensor:
    builder = site.builder
    repeats = {axis: _repeats(site, stretch) for axis, stretch in stretches.items()}
    tables = {a: _nearest_places(site, each) for a, each in stretches.items() if not repeats[a]}
    if open_tables := {axis: table for axis, table in tables.items() if not table.is_constant}:
        x = _gathered(builder, builder.dense(x), open_tables)
    for axis, stretch in stretches.items():
        if repeats[axis]:
            x = _repeated(x, axis, stretch.new, repeats[axis])
        elif axis not in open_tables:
            x = take(builder, x, tables[axis], axis)
    return x


def _gathered(builder: Builder, x: Tensor, tables: dict[int, Tensor]) -> Tensor:
    return builder.compute(
        "resize",
        tuple(tables[axis].size if axis in tables else size for axis, size in enumerate(x.shape)),
        lambda *at: x(*(tables[axis](i) if axis in tables else i for axis, i in enumerate(at))),
        x.order,
    )


def _repeated(x: Tensor, axis: int, length: int, repeats: int) -> Tensor:
    return x.view(put(x.shape, axis, length), lambda *at: put(at, axis, at[axis] // repeats))


def _repeats(site: Site, stretch: Stretch) -> int:
    """How often each element comes, if that is all that happens to the axis; else 0."""
    if stretch.old == 1:
        return stretch.new
    if not stretch.is_fixed:
        is_whole = isinstance(stretch.scale, float) and stretch.scale.is_integer()
        if not is_whole or coordinate_mode(site) in ("align_corners", "tf_crop_and_resize"):
            return 0
        assert isinstance(stretch.scale, float)
        stretch = Stretch(_SAMPLE_LENGTH, _SAMPLE_LENGTH * int(stretch.scale), stretch.scale)
    repeats, table = max(stretch.new // stretch.old, 1), _nearest_places(site, stretch).value
    return repeats * np.array_equal(table, np.arange(stretch.new) // repeats)


def _nearest_places(site: Site, stretch: Stretch) -> Tensor:
    rule = site.attribute("nearest_mode", "round_prefer_floor" if site.opset >= 11 else "")

    def place(output: Index) -> Expression:
        at = coordinate(site, stretch, output)
        fraction = sub(at, below := _floor(at))
        # A tie stays one, whichever way the division rounded.
        is_tie, is_past = less(absolute(sub(fraction, 0.5)), 1e-6), less(0.5, fraction)
        goes_up = {
            "round_prefer_floor": all_of(is_past, apply("not", is_tie)),
            "round_prefer_ceil": apply("or", is_past, is_tie),
            "floor": less(1, fraction),
            "ceil": less(0, fraction),
            "": all_of(less(0, fraction), less(real(stretch.scale), 1)),
        }[rule]
        return _inside(select(goes_up, add(below, 1), below), stretch)

    return site.builder.compute("places", (stretch.new,), place)


def _filter(site: Site, stretch: Stretch) -> tuple[Operand, int]:
    """How much antialiasing widens it, and how many taps it has on each side."""
    support = 2 if site.attribute("mode") == "cubic" else 1
    if not site.attribute("antialias", 0):
        return 1, support
    if isinstance(stretch.scale, float):
        width = 1 / min(stretch.scale, 1)
        return width, math.ceil(support * width)
    # The new length is rounded, so the scale is at least (new - 0.5) / old.
    radius = ceil_divide(2 * support * stretch.old, greatest(2 * stretch.new - 1, 1))
    return div(1, minimum(cast(stretch.scale, FLOAT64), 1)), greatest(radius, support)


def _share(site: Site, distance: Expression) -> Expression:
    if site.attribute("mode") != "cubic":
        return maximum(sub(1, distance), 0)

    def polynomial(factors: Sequence[Operand]) -> Expression:
        total = mul(distance, factors[0])
        for factor in factors[1:-1]:
            total = mul(add(total, factor), distance)
        return add(total, factors[-1])

    a = site.attribute("cubic_coeff_a", -0.75)
    near, far = polynomial([a + 2, -a - 3, 0, 1]), mul(polynomial([1, -5, 8, -4]), a)
    return select(less(distance, 1), near, select(less(distance, 2), far, 0))


def _interpolate(site: Site, x: Tensor, axis: int, stretch: Stretch) -> Tensor:
    builder, (width, radius) = site.builder, _filter(site, stretch)
    excludes = site.attribute("exclude_outside", 0)
    if stretch.old == 1 and not stretch.is_fixed:
        return _repeated(x, axis, stretch.new, stretch.new)

    def tapped(output: Index, tap: Index) -> tuple[Expression, Expression]:
        at = cast(coordinate(site, stretch, output), FLOAT64)
        return at, add(_floor(at), tap + (1 - radius))

    def share(output: Index, tap: Index) -> Expression:
        at, place = tapped(output, tap)
        value = _share(site, div(absolute(sub(place, at)), width))
        is_inside = all_of(apply("le", 0, place), less(place, stretch.old))
        return select(is_inside, value, 0) if excludes else value

    def place(output: Index, tap: Index) -> Expression:
        at, place = tapped(output, tap)
        if width != 1:  # a tap of no share would bring in a NaN from outside the filter
            place = select(apply("eq", share(output, tap), 0), _floor(add(at, 0.5)), place)
        return _inside(place, stretch)

    shape = (stretch.new, 2 * radius)
    shares = builder.compute("shares", shape, share)
    if excludes or width != 1:
        shares = builder.map("shares", div, shares, builder.reduce("sum", shares, [1]))
    shares = builder.map("shares", lambda value: cast(value, x.dtype), shares)
    return _blend(builder, x, axis, builder.compute("places", shape, place), shares)


def _blend(builder: Builder, x: Tensor, axis: int, places: Tensor, shares: Tensor) -> Tensor:
    x, (length, taps) = builder.dense(x), places.shape

    def term(*at: Index) -> Expression:
        share = shares(at[axis], at[-1])
        product = mul(x(*put(at[:-1], axis, places(at[axis], at[-1]))), share)
        # A run may leave the axis as it is, and an infinity must then stay in its place.
        return product if shares.is_constant else select(apply("eq", share, 0), 0, product)

    shape = put(x.shape, axis, length)
    if is_open(taps) or taps > 4:
        return builder.compute("resize", shape, term, x.order, (taps,), kind="window")
    return builder.compute(
        "resize",
        shape,
        lambda *at: reduce(add, (term(*at, Index(tap)) for tap in range(taps))),
        x.order,
    )


def _affine_grid(site: Site) -> Tensor:
    """ONNX's own definition takes a dozen kernels, and fails on a batch of 1."""
    theta, (batch, _, *image) = site[0], site.numbers(1, "size")
    rank, corners = len(image), site.attribute("align_corners", 0)
    why = f"a matrix of {list(theta.shape)} does not fit {batch} images of {image}"
    for size, wanted in zip(theta.shape, (batch, rank, rank + 1), strict=True):
        require_equal(size, wanted, why)

    def spread(index: Index, size: int) -> Expression:
        """From -1 to 1. A single corner is at 1, as in ONNX Runtime."""
        span = of_size(greatest(size - corners, 1), theta.dtype)
        return sub(1, div(cast((size - index) * 2 - (1 + corners), theta.dtype), span))

    def element(n: Index, *at: Index) -> Expression:
        places = [*map(spread, at, image)][::-1]
        terms = (mul(theta(n, at[-1], Index(k)), place) for k, place in enumerate(places))
        return add(reduce(add, terms), theta(n, at[-1], Index(rank)))

    return site.builder.compute("grid", (theta.shape[0], *image, rank), element)


TRANSLATORS: dict[str, Translator] = {
    "AffineGrid": _affine_grid,
    "Resize": _resize,
    "Upsample": _resize,
}

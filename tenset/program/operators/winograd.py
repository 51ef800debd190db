"""Winograd's minimal filtering for 2-D convolutions of stride 1, built by Cook-Toom interpolation.

Each transform is two one-dimensional passes, written so that opposite points share their sums.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from tenset.program.dtype import FLOAT32
from tenset.program.expression import Expression, apply, widened
from tenset.program.graph import ComputeGraph, Stage, compute, placeholder
from tenset.program.index import Index
from tenset.program.operators.contraction import Contraction, term_of
from tenset.program.size import ceil_divide, is_below, is_open

# With these and infinity a patch is at most 6 wide. More points would cost float32 too many digits.
_POINTS = (0, 1, -1, 2, -2)
_HALF_SPAN = 4  # a half's transformed weights are halves too, and only F(2x2) hardly magnifies that
_MIN_CHANNELS = 8
_SHORT_BITS = 16  # weights in 16-bit floats need more, since their exponents differ


class _Matrices(NamedTuple):
    data: np.ndarray
    weights: np.ndarray
    output: np.ndarray


@cache
def _matrices(tile: int, window: int) -> _Matrices:
    points = _POINTS[: tile + window - 2]
    others = [[other for other in points if other != point] for point in points]
    data = [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    scales = [
        np.polyval(np.poly(roots), point) for point, roots in zip(points, others, strict=True)
    ]
    weights = np.vander(points, window, increasing=True) / np.array(scales)[:, None]
    output = np.vander(points, tile, increasing=True)
    return _Matrices(
        np.array(data),
        np.vstack([weights, np.eye(window)[-1]]),
        np.vstack([output, np.eye(tile)[-1]]).T,
    )


def transform_weights(recipe: str, weights: np.ndarray) -> np.ndarray:
    """The recipe is "winograd", the tile, and where the weights keep kh, kw, channel and filter."""
    tile, *order = map(int, recipe.split()[1:])
    taps = weights.transpose(order)
    matrix = _matrices(tile, len(taps)).weights
    return np.kron(matrix, matrix).astype(np.float32) @ taps.reshape(len(taps) ** 2, -1)


def untransformed_bytes(weight: Stage) -> int:
    """Those that it has in the task's own graph."""
    if not weight.recipe.startswith("winograd"):
        return weight.nbytes
    span, tile = weight.shape[0], int(weight.recipe.split()[1])
    return weight.nbytes // span**2 * (span - tile + 1) ** 2


def keeps_exact(graph: ComputeGraph, weights: Sequence[np.ndarray | None]) -> bool:
    """False if `graph` transforms weights that are whole numbers, or such over a power of two.

    Their products with whole numbers are exact in the file, and the transforms' sixths are not.
    With trained weights every product is rounded anyway.
    """
    for stage, values in zip(graph.inputs, weights, strict=True):
        if stage.recipe.startswith("winograd") and values is not None:
            values = stage.dtype.from_storage(values)
            if np.abs(values).max() > stage.dtype.largest / 4:  # the transform could overflow
                return False
            step = 2.0 ** (np.frexp(np.abs(values).max())[1] - _SHORT_BITS)
            if not np.any(values.flat[:64] % step) and not np.any(values % step):
                return False
    return True


def _scaled(terms: Sequence[tuple[float, Expression]]) -> tuple[float, Expression]:
    """(scale, sum), with the sum's last coefficient 1 so that equal sums look equal."""
    scale, total = terms[-1]
    for coefficient, value in terms[:-1]:
        ratio = coefficient / scale
        total = (
            apply("add" if ratio > 0 else "sub", total, value)
            if abs(ratio) == 1
            else apply("add", apply("mul", value, ratio), total)
        )
    return scale, total


def _combination(terms: Sequence[tuple[float, Expression]]) -> Expression:
    scale, total = _scaled(sorted((t for t in terms if t[0]), key=lambda term: term[0] == 1))
    return total if scale == 1 else apply("mul", total, scale)


def _data_row(row: np.ndarray, values: Sequence[Expression]) -> Expression:
    terms = list(zip(map(float, row), values, strict=True))
    halves = [[term for term in terms[parity::2] if term[0]] for parity in (0, 1)]
    return _combination([_scaled(half) for half in halves if half])


def _output_row(row: np.ndarray, values: Sequence[Expression]) -> Expression:
    terms = list(zip(map(float, row), values, strict=True))
    paired = (len(terms) - 2) // 2 * 2  # the points after 0 that have their opposite
    pairs = [_scaled(terms[first : first + 2][::-1]) for first in range(1, paired, 2)]
    return _combination([*terms[:1], *pairs, *terms[paired + 1 :]])


def winograd_variants(graph: ComputeGraph, contraction: Contraction) -> dict[str, ComputeGraph]:
    stage, data, weight = contraction
    if (len(stage.axes), len(stage.reduce_axes)) != (4, 3) or term_of(stage) is not stage.body:
        return {}
    if contraction.is_quantized:
        return {}
    n, h, w, f, kh, kw, c = map(Index.of, stage.axes + stage.reduce_axes)
    window, width, channels = (axis.extent for axis in stage.reduce_axes)
    if (
        data.indices != (n, h + kh, w + kw, c)
        or window != width
        or not graph.by_name[weight.tensor].is_weight
        or is_open(window, channels, stage.shape[-1])
        or window < 3
        or (stage.dtype, data.dtype) != (FLOAT32, FLOAT32)
        or len(weight.indices) != 4
        or set(weight.indices) != {kh, kw, c, f}
        or min(channels, stage.shape[-1]) < _MIN_CHANNELS
        or len(graph.consumers(weight.tensor)) > 1
        or graph.by_name[weight.tensor].size != window * window * channels * stage.shape[-1]
    ):
        return {}
    order = [weight.indices.index(axis) for axis in (kh, kw, c, f)]
    span = _HALF_SPAN if weight.dtype.is_half else len(_POINTS) + 1
    return {
        f"winograd{tile}": _variant(graph, contraction, tile, order)
        for tile in range(2, span + 2 - window)
        if not any(is_below(size, tile) for size in stage.shape[1:3])
    }


def _variant(
    graph: ComputeGraph, contraction: Contraction, tile: int, order: list[int]
) -> ComputeGraph:
    stage, image = contraction.stage, graph.by_name[contraction.first.tensor]
    batch, height, width, filters = stage.shape
    window, _, channels = (axis.extent for axis in stage.reduce_axes)
    span, matrices = tile + window - 1, _matrices(tile, window)
    down, across = ceil_divide(height, tile), ceil_divide(width, tile)
    tiles = batch * down * across
    kernel = replace(
        placeholder(
            contraction.second.tensor, (span, span, channels, filters), contraction.second.dtype
        ),
        is_weight=True,
        recipe=" ".join(map(str, ["winograd", tile, *order])),
    )

    def read(t: Index, a: Index, b: Index, c: Index) -> Expression:
        # Past the edge any value will do: it reaches only outputs that are dropped.
        return image(
            t // across // down,
            (t // across % down * tile + a).at_most(image.shape[1] - 1),
            (t % across * tile + b).at_most(image.shape[2] - 1),
            c,
        )

    def forward(row: Index, values: Sequence[Expression]) -> Expression:
        return apply("pick", row, *(_data_row(each, values) for each in matrices.data))

    def back(row: Index, values: Sequence[Expression]) -> Expression:
        return apply("pick", row, *(_output_row(each, values) for each in matrices.output))

    points, shape = range(span), (tiles, span, span, channels)
    patch = compute("winograd_patch", shape, read, "t a b c")
    half_in = compute(
        "winograd_half_in",
        shape,
        lambda t, a, b, c: forward(a, [patch(t, i, b, c) for i in points]),
        "t a b c",
    )
    data = compute(
        "winograd_data",
        (span, span, tiles, channels),
        lambda a, b, t, c: forward(b, [half_in(t, a, i, c) for i in points]),
        "a b t c",
    )
    product = compute(
        "winograd_product",
        (span, span, tiles, filters),
        lambda a, b, t, f, c: data(a, b, t, c) * widened(kernel(a, b, c, f)),
        "a b t f",
        (channels,),
        "c",
    )
    half_out = compute(
        "winograd_half_out",
        (tiles, tile, span, filters),
        lambda t, h, b, f: back(h, [product(i, b, t, f) for i in points]),
        "t h b f",
    )
    result = compute(
        "winograd_result",
        (tiles, tile, tile, filters),
        lambda t, h, w, f: back(w, [half_out(t, h, i, f) for i in points]),
        "t h w f",
    )
    output = compute(
        stage.name,
        stage.shape,
        lambda n, h, w, f: result(
            (n * down + h // tile) * across + w // tile, h % tile, w % tile, f
        ),
        "n h w f",
    )
    stages: list[Stage] = [kernel, patch, half_in, data, product, half_out, result, output]
    return ComputeGraph.of([*graph.stages, *stages], graph.arguments, graph.flops)

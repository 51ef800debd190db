"""TOPI's Winograd convolution: NHWC, 3x3 and stride 1, on weights that are transformed already."""

from collections.abc import Iterator, Sequence

import numpy as np

from tenset.program.expression import Constant, Expression, all_of, apply
from tenset.program.graph import Stage, compute, placeholder
from tenset.program.index import Index
from tenset.records.relay.window import Shape, Window, pad

# TOPI's interpolation points, by the width of a patch.
_POINTS = {4: (0, -1, 1), 6: (0, -1, 1, 0.5, -2), 8: (0, -1, 1, 0.5, -0.5, 2, -2)}


def winograd_convolutions(
    inputs: Sequence[Shape], output: Shape, _: Shape
) -> Iterator[list[Stage]]:
    if [len(shape) for shape in (*inputs[:2], output)] != [4, 4, 4]:
        return
    (batch, *source, channels), patch = inputs[0], inputs[1][0]
    totals = [new + 2 - old for old, new in zip(source, output[1:3], strict=True)]
    if patch not in _POINTS or batch != output[0] or min(totals) < 0:
        return
    if inputs[1] != (patch, patch, output[3], channels):
        return
    tile, filters = patch - 2, output[3]
    down, across = (-(-size // tile) for size in output[1:3])
    tiles = batch * down * across
    # TOPI pads both axes by the same extra, which it takes from the width and the output's height.
    extra = across * tile + 2 - output[1] - totals[0]
    windows = [
        Window(
            3, 1, total // 2, max(total - total // 2 + extra, count * tile + 2 - old - total // 2)
        )
        for total, count, old in zip(totals, (down, across), source, strict=True)
    ]
    data, weight = placeholder("data", inputs[0]), placeholder("weight", inputs[1], is_weight=True)
    padded = pad("data_pad", data, 1, windows)
    b, a = _transforms(patch)
    patches = compute(
        "input_tile",
        (patch, patch, tiles, channels),
        lambda i, j, p, c: padded(
            p // (down * across), p // across % down * tile + i, p % across * tile + j, c
        ),
        "eps nu p ci",
    )
    packed = _transformed("data_pack", patches, b, "eps nu p ci")
    products = compute(
        "bgemm",
        (patch, patch, tiles, filters),
        lambda i, j, p, f, c: packed(i, j, p, c) * weight(i, j, f, c),
        "eps nu p co",
        (channels,),
        "ci",
    )
    inverse = _transformed("inverse", products, a, "vh vw p co")
    image = compute(
        "conv2d_winograd",
        output,
        lambda n, h, w, f: inverse(
            h % tile, w % tile, (n * down + h // tile) * across + w // tile, f
        ),
        "n h w co",
    )
    yield [data, padded, patches, b, packed, weight, products, a, inverse, image]


def _transformed(name: str, source: Stage, matrix: Stage, axes: str) -> Stage:
    patch, size = matrix.shape
    return compute(
        name,
        (size, size, *source.shape[2:]),
        lambda i, j, p, c, r, s: apply("mul", source(r, s, p, c) * matrix(r, i), matrix(s, j)),
        axes,
        (patch, patch),
        "r_a r_b",
    )


def _transforms(patch: int) -> tuple[Stage, Stage]:
    points = _POINTS[patch]
    rows = [np.append(np.poly([p for p in points if p != point])[::-1], 0) for point in points]
    rows[0] *= np.sign(rows[0][0])
    data = np.array([*rows, np.poly(points)[::-1]]).T
    output = np.vstack([np.vander(points, patch - 2, increasing=True), np.eye(patch - 2)[-1]])
    return _table("B", data), _table("A", output)


def _table(name: str, values: np.ndarray) -> Stage:
    def element(i: Index, j: Index) -> Expression:
        chosen: Expression = Constant(0.0)
        for (row, column), value in np.ndenumerate(values):
            is_here = all_of(apply("eq", i, row), apply("eq", j, column))
            chosen = apply("select", is_here, Constant(float(value) + 0), chosen)
        return chosen

    return compute(name, values.shape, element, "i j")

"""The CUDA kernels of a kit: a few operators, each in a few configurations that were not tuned.
portable/cuda_operators.py has the same operators in NumPy and in PyTorch."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import tenset

Tile = tuple[int, int, int]  # along one axis: virtual threads, threads, and elements of a thread


class Case(NamedTuple):
    operator: str
    shapes: tuple[tuple[int, ...], ...]  # of the inputs, and then of the output
    configs: Sequence[dict]


def _tiled(
    program: tenset.Program, output: str, sources: Sequence[str], tiles: Sequence[Tile], depth: int
) -> tenset.Program:
    """A block's threads fetch `depth` steps of both sources together; each sums in registers."""
    axes, letters = program.loops(output)[: len(tiles)], "zyx"[-len(tiles) :]
    sums = program.cache_write(output)
    slices = [program.cache_read(each, "shared", [sums]) for each in sources]
    parts = [program.split(output, axis, tile) for axis, tile in zip(axes, tiles, strict=True)]
    blocks, virtual, threads, own = zip(*parts, strict=True)
    program.reorder(output, [*blocks, *virtual, *threads, *own])
    for block, vthread, thread, letter in zip(blocks, virtual, threads, letters, strict=True):
        program.bind(output, block, f"blockIdx.{letter}")
        program.bind(output, vthread, "vthread")
        program.bind(output, thread, f"threadIdx.{letter}")
    program.compute_at(sums, output, threads[-1])
    loops = program.loops(sums)
    outer, inner = program.split(sums, loops[len(tiles)], depth)
    program.reorder(sums, [outer, inner, *loops[len(tiles) + 1 :], *loops[: len(tiles)]])
    program.pragma(sums, outer, "auto_unroll_max_step$512")
    for stage in slices:
        program.compute_at(stage, sums, outer)
        fused = program.fuse(stage, program.loops(stage))
        _, *fetchers = program.split(stage, fused, [tile[1] for tile in tiles])
        for loop, letter in zip(fetchers, letters, strict=True):
            program.bind(stage, loop, f"threadIdx.{letter}")
    return program


def _matmul(shapes: Sequence[tuple], tiles: Sequence[Tile], depth: int) -> tenset.Program:
    from tvm import te

    a, b = te.placeholder(shapes[0], name="a"), te.placeholder(shapes[1], name="b")
    k = te.reduce_axis((0, shapes[1][0]), "k")
    c = te.compute(shapes[2], lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    return _tiled(tenset.Program(tenset.register([a, b, c])), "c", ["a", "b"], tiles, depth)


def _conv2d(shapes: Sequence[tuple], tiles: Sequence[Tile], depth: int) -> tenset.Program:
    """3x3, padded by 1."""
    from tvm import te, tirx

    image, filters = (te.placeholder(shapes[at], name=x) for at, x in enumerate(["image", "taps"]))
    channels, height, width = shapes[0]

    def padded(c: tirx.Var, h: tirx.Var, w: tirx.Var) -> object:
        inside = tirx.all(h >= 1, h <= height, w >= 1, w <= width)
        return tirx.if_then_else(inside, image[c, h - 1, w - 1], 0.0)

    pad = te.compute((channels, height + 2, width + 2), padded, name="pad")
    c, y, x = (te.reduce_axis((0, n), name) for n, name in zip(shapes[1][1:], "cyx", strict=True))
    conv = te.compute(
        shapes[2],
        lambda f, h, w: te.sum(pad[c, h + y, w + x] * filters[f, c, y, x], axis=[c, y, x]),
        name="conv",
    )
    program = tenset.Program(tenset.register([image, filters, conv]))
    _tiled(program, "conv", ["pad", "taps"], tiles, depth).compute_inline("pad")
    return program


def _softmax(shapes: Sequence[tuple], threads: int) -> tenset.Program:
    """A block for each row, whose threads share both reductions."""
    from tvm import te

    x, (rows, columns) = te.placeholder(shapes[0], name="x"), shapes[0]
    j, k = te.reduce_axis((0, columns), "j"), te.reduce_axis((0, columns), "k")
    most = te.compute((rows,), lambda i: te.max(x[i, j], axis=j), name="most")
    total = te.compute((rows,), lambda i: te.sum(te.exp(x[i, k] - most[i]), axis=k), name="total")
    y = te.compute(shapes[0], lambda i, c: te.exp(x[i, c] - most[i]) / total[i], name="y")
    program = tenset.Program(tenset.register([x, y]))
    for stage in ("y", "total", "most"):
        _, inner = program.split(stage, program.loops(stage)[1], threads)
        program.bind(stage, inner, "threadIdx.x")
        if stage != "y":
            program.compute_at(stage, "y", "i")
    program.bind("y", "i", "blockIdx.x")
    return program


def _bias_relu(shapes: Sequence[tuple], threads: int, each: int) -> tenset.Program:
    from tvm import te

    x, bias = te.placeholder(shapes[0], name="x"), te.placeholder(shapes[1], name="bias")
    y = te.compute(shapes[0], lambda i, j: te.max(x[i, j] + bias[j], 0.0), name="y")
    program = tenset.Program(tenset.register([x, bias, y]))
    block, _, thread = program.split("y", program.fuse("y", ["i", "j"]), [each, threads])
    program.bind("y", block, "blockIdx.x")
    program.bind("y", thread, "threadIdx.x")
    return program


_PROGRAMS: dict[str, Callable[..., tenset.Program]] = {
    "matmul": _matmul,
    "conv2d": _conv2d,
    "softmax": _softmax,
    "bias_relu": _bias_relu,
}

CASES = (
    Case("matmul", ((2048, 2048),) * 3, [
        {"tiles": [(1, 16, 4), (4, 16, 1)], "depth": 16},
        {"tiles": [(2, 16, 4), (8, 16, 1)], "depth": 8},
        {"tiles": [(1, 8, 8), (4, 32, 1)], "depth": 16},
    ]),
    Case("matmul", ((127, 769), (769, 3001), (127, 3001)), [  # no tile divides these
        {"tiles": [(1, 8, 4), (2, 32, 1)], "depth": 16},
        {"tiles": [(1, 16, 4), (4, 16, 1)], "depth": 8},
    ]),
    Case("conv2d", ((64, 56, 56), (64, 64, 3, 3), (64, 56, 56)), [
        {"tiles": [(1, 4, 4), (1, 4, 1), (2, 14, 1)], "depth": 4},
        {"tiles": [(2, 8, 2), (1, 1, 2), (1, 28, 1)], "depth": 8},
        {"tiles": [(1, 8, 1), (1, 2, 2), (1, 8, 1)], "depth": 8},
    ]),
    Case("conv2d", ((256, 14, 14), (256, 256, 3, 3), (256, 14, 14)), [
        {"tiles": [(1, 4, 2), (1, 2, 1), (1, 14, 1)], "depth": 8},
        {"tiles": [(1, 4, 1), (1, 7, 1), (1, 7, 2)], "depth": 16},
    ]),
    Case("softmax", ((4096, 1000),) * 2, [{"threads": 32}, {"threads": 128}, {"threads": 256}]),
    Case("bias_relu", ((4096, 4096), (4096,), (4096, 4096)), [
        {"threads": 256, "each": 1}, {"threads": 256, "each": 4},
    ]),
)  # fmt: skip


def pack_cuda(folder: Path, cases: Sequence[Case]) -> list[dict]:
    """Writes each source, and returns the entries for kit.json."""
    folder.mkdir()
    entries = []
    for number, (operator, shapes, configs) in enumerate(cases):
        kernels = []
        for at, config in enumerate(configs):
            path = folder / f"{operator}{number}_{at}.cu"
            path.write_text(_PROGRAMS[operator](shapes, **config).cuda_source())
            kernels.append({"source": path.name, "config": config})
        entries.append({"operator": operator, "shapes": shapes, "kernels": kernels})
    return entries

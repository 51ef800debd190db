"""Dense layers and batched matmuls, plain and in x86's packed forms."""

from collections.abc import Iterator, Sequence

from tenset.program.expression import Expression
from tenset.program.graph import Stage, compute, placeholder
from tenset.program.index import Index
from tenset.records.relay.window import Shape


def matmuls(inputs: Sequence[Shape], output: Shape, extents: Shape) -> Iterator[list[Stage]]:
    if len(inputs) < 2 or not len(inputs[0]) == len(output) in (2, 3):
        return
    for left_transposed in (False, True):
        for right_transposed in (True, False):
            yield from matmul(inputs[0], inputs[1], output, left_transposed, right_transposed)
    if len(output) == 2 and inputs[0][0] == output[0]:
        yield from _packed(placeholder("data", inputs[0]), inputs[1], output, extents)


def matmul(
    left: Shape, right: Shape, output: Shape, left_transposed: bool, right_transposed: bool
) -> Iterator[list[Stage]]:
    if len(right) != len(output):
        return
    rows, depth = left[:-3:-1] if left_transposed else left[-2:]
    if (depth, output[-1]) != (right[:-3:-1] if right_transposed else right[-2:]):
        return
    if rows != output[-2] or not {left[:-2], right[:-2]} <= {output[:-2], (1,)}:
        return
    data, weight = placeholder("data", left), placeholder("weight", right, is_weight=True)

    def element(*indices: Index) -> Expression:
        *batch, i, j, k = indices
        a = data(*(b % left[0] for b in batch), *((k, i) if left_transposed else (i, k)))
        return a * weight(*(b % right[0] for b in batch), *((j, k) if right_transposed else (k, j)))

    name, axes = ("T_dense", "i j") if len(output) == 2 else ("compute", "b i j")
    yield [data, weight, compute(name, output, element, axes, (depth,), "k")]


def _packed(data: Stage, right: Shape, output: Shape, extents: Shape) -> Iterator[list[Stage]]:
    weight, depth, columns = placeholder("weight", right), data.shape[1], output[1]

    def product(panels: Stage) -> Stage:
        width = panels.shape[2]
        return compute(
            "compute",
            output,
            lambda i, j, k: data(i, k) * panels(j // width, k, j % width),
            "y x",
            (depth,),
            "k",
        )

    if len(right) == 3 and (right[0] * right[2], right[1]) == (columns, depth):
        yield [data, weight, product(weight)]
    if right != (columns, depth):
        return
    width = next(size for size in (16, 8, 4, 2, 1) if not columns % size)
    panels = compute(
        "packed_weight",
        (columns // width, depth, width),
        lambda z, y, x: weight(z * width + x, y),
        "z y x",
    )
    yield [data, weight, panels, product(panels)]
    if len(extents) == 4 and extents[2] * extents[3] == depth:  # summed lane by lane, then across
        lanes = extents[2]
        partial = compute(
            "compute",
            (*output, lanes),
            lambda i, j, lane, k: data(i, k * lanes + lane) * weight(j, k * lanes + lane),
            "z y x",
            extents[3:],
            "k",
        )
        yield [data, weight, partial, compute("compute#2", output, partial, "y x", (lanes,), "kk")]

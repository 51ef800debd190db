"""Graphs for keys that hold a function's arguments, where those and the steps leave no doubt."""

from collections.abc import Iterator, Sequence

from tenset.program.graph import ComputeGraph
from tenset.records.relay.candidates import around, candidates
from tenset.records.relay.epilogue import INPUT
from tenset.records.relay.matmul import matmul
from tenset.records.relay.window import Shape, Window, likeliest_windows


def function_candidates(
    arguments: Sequence[int], outline: str, extents: Shape
) -> Iterator[ComputeGraph]:
    if len(extents) in (3, 4) and sorted(arguments) == sorted(extents):
        yield from _matmuls(outline, extents)
    if len(extents) in (5, 7, 9):
        yield from _convolutions(arguments, outline, extents)


def _matmuls(outline: str, extents: Shape) -> Iterator[ComputeGraph]:
    """As in Ansor's tutorial, where neither operand is transposed."""
    *batch, rows, columns, depth = extents
    left, right, output = (*batch, rows, depth), (*batch, depth, columns), extents[:-1]
    inputs = [left, right, *[output] * (outline.count(INPUT) - 2)]
    for core in matmul(left, right, output, False, False):
        if graph := around(core, 0, outline, inputs):
            yield graph


def _convolutions(arguments: Sequence[int], outline: str, extents: Shape) -> Iterator[ComputeGraph]:
    """With channels last, from the data's shape, filters, window, stride, padding, and perhaps a
    dilation of 1 and the groups."""
    rank = len(extents) // 2 + 1
    data, output, sizes = tuple(arguments[:rank]), extents[:rank], extents[rank:-1]
    match arguments[rank:]:
        case [filters, size, stride, margin, *rest] if rest[:1] in ([], [1]) and min(data) > 0:
            stated = [Window(size, stride, margin, margin)] * len(sizes)
            if (
                filters == output[-1]
                and likeliest_windows(sizes, data[1:-1], output[1:-1]) == stated
            ):
                yield from candidates([data, (*extents[rank:], filters), output], outline, extents)

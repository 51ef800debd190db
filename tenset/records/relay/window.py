"""Sliding windows: the likeliest stride and padding between two sizes, and the padding stage."""

from collections.abc import Sequence
from typing import NamedTuple

from tenset.program.expression import Expression, all_of, apply
from tenset.program.graph import Stage, compute
from tenset.program.index import Index

Shape = tuple[int, ...]


class Window(NamedTuple):
    size: int
    stride: int
    before: int
    after: int


def likeliest_window(size: int, source: int, result: int, padded: bool = True) -> Window | None:
    """Windows that tile the source come first, then "same" padding, none, and any other."""
    if size * result == source and (not padded or size > 2 or result == 1 or size == 1):
        return Window(size, size, 0, 0)
    same = (size - 1) // 2
    for margin in (same, 0, *range(1, min(same, 16))) if padded else (0,):
        room = source + 2 * margin - size
        stride = room // result + 1
        if room >= 0 and room // stride + 1 == result:
            return Window(size, stride, margin, margin)
    stride = -(-source // result)
    total = (result - 1) * stride + size - source
    return Window(size, stride, total // 2, total - total // 2) if padded and total > 0 else None


def likeliest_windows(
    sizes: Shape, source: Shape, result: Shape, padded: bool = True
) -> list[Window]:
    """One for each axis, or none."""
    found = [likeliest_window(*each, padded) for each in zip(sizes, source, result, strict=True)]
    return [] if None in found else [window for window in found if window]


def is_padded(windows: Sequence[Window]) -> bool:
    return any(window.before or window.after for window in windows)


def slide(windows: Sequence[Window], pixel: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
    return [at * each.stride + k for each, at, k in zip(windows, pixel, tap, strict=True)]


def pad(
    name: str, data: Stage, first: int, windows: Sequence[Window], fill: float = 0, axes: str = ""
) -> Stage:
    """The windows are those of the axes from `first` on."""
    shape = list(data.shape)
    for axis, window in enumerate(windows, first):
        shape[axis] += window.before + window.after

    def element(*indices: Index) -> Expression:
        moved, inside = list(indices), []
        for axis, window in enumerate(windows, first):
            moved[axis] -= window.before
            inside.append(apply("le", window.before, indices[axis]))
            inside.append(apply("lt", indices[axis], window.before + data.shape[axis]))
        return apply("if", all_of(*inside), data(*moved), fill)

    return compute(name, shape, element, axes)


def numbered_axes(rank: int) -> str:
    return " ".join(f"ax{axis}" for axis in range(rank))

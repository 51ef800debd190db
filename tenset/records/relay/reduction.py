"""Operators with no weights: pools, softmax, and the means and variances of normalization."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from tenset.program.expression import Expression, apply
from tenset.program.graph import Stage, compute, placeholder
from tenset.program.index import Index
from tenset.records.relay.window import (
    Shape,
    Window,
    is_padded,
    likeliest_windows,
    numbered_axes,
    pad,
    slide,
)

_LOWEST_FLOAT32 = -3.4028234663852886e38
# By rank, the first spatial axis and their number in each layout: NWC, NCW, NHWC, NCHW, NCHWc, ...
_PIXEL_AXES = {3: [(1, 1), (2, 1)], 4: [(1, 2), (2, 2)], 5: [(2, 2), (1, 3), (2, 3)]}


def pools(inputs: Sequence[Shape], output: Shape, extents: Shape) -> Iterator[list[Stage]]:
    """Only an rfactor's split records a window, and then only its area."""
    data, rank = inputs[0], len(output)
    layouts = _PIXEL_AXES.get(rank, []) if len(data) == rank else []
    for first, count in sorted(layouts, key=lambda at: len(set(data[at[0] : sum(at)]))):
        end = first + count
        if data[:first] + data[end:] != output[:first] + output[end:]:
            continue
        source, result = data[first:end], output[first:end]
        if result == (1,):  # a normalization's mean, more likely
            continue
        for area, padded in itertools.product((0, *extents[:1]), (True, False)):
            for sizes in _window_sizes(source, result, area, padded):
                windows = likeliest_windows(sizes, source, result, padded)
                if padded and windows and not is_padded(windows):  # rounded up, or even and "same"
                    windows = [window._replace(after=window.size - 1) for window in windows]
                if windows:
                    yield _pool(data, output, first, windows, "sum")
                    yield _pool(data, output, first, windows, "max")
                    break


def _window_sizes(source: Shape, result: Shape, area: int, padded: bool) -> Iterator[Shape]:
    pairs = list(zip(source, result, strict=True))
    covering = tuple(old - (new - 1) * (old // new) for old, new in pairs)
    guesses = [(3,) * len(source), covering] if padded else [covering]
    if area:
        guesses.append((round(area ** (1 / len(source))),) * len(source))
        guesses += itertools.product(range(1, 8), repeat=len(source))
    return (sizes for sizes in guesses if area in (0, math.prod(sizes)))


def _pool(
    shape: Shape, output: Shape, first: int, windows: Sequence[Window], reducer: str
) -> list[Stage]:
    stages, rank, end = [placeholder("data", shape)], len(output), first + len(windows)
    axes, sizes = numbered_axes(rank), [window.size for window in windows]
    if is_padded(windows):
        fill = _LOWEST_FLOAT32 if reducer == "max" else 0
        stages.append(pad("pad_temp", stages[0], first, windows, fill, axes))

    def element(*at: Index) -> Expression:
        return stages[-1](*at[:first], *slide(windows, at[first:end], at[rank:]), *at[end:rank])

    names = ["dd", "dh", "dw"][-len(sizes) :]
    if math.prod(output[first:end]) == 1:
        names = [f"rv{axis}" for axis in range(len(sizes))]
    pooled = compute("tensor", output, element, axes, sizes, " ".join(names), reducer)
    return [*stages, pooled] + [_averaged("tensor#2", pooled)] * (reducer == "sum")


def _averaged(name: str, total: Stage) -> Stage:
    count, axes = total.iterations // total.size, numbered_axes(len(total.shape))
    return compute(name, total.shape, lambda *at: total(*at) / count, axes)


def _reduced(
    name: str,
    element: Callable[..., Expression],
    shape: Shape,
    over: Sequence[int],
    reducer: str = "sum",
    keeps_axes: bool = False,
    is_softmax: bool = False,
) -> Stage:
    kept = [axis for axis in range(len(shape)) if keeps_axes or axis not in over]

    def read(*indices: Index) -> Expression:
        at = dict(zip([*kept, *over], indices, strict=True))
        return element(*(at[axis] for axis in range(len(shape))))

    output = [1 if axis in over else shape[axis] for axis in kept]
    axes = "" if is_softmax else numbered_axes(len(kept))
    reduce_axes = "k" if is_softmax else " ".join(f"k{axis}" for axis in over)
    return compute(name, output, read, axes, [shape[axis] for axis in over], reduce_axes, reducer)


def means(inputs: Sequence[Shape], output: Shape, _: Shape) -> Iterator[list[Stage]]:
    """Of the data, of its squares, or of its squared distances from a given mean; and sums."""
    shape, axes = inputs[0], numbered_axes(len(inputs[0]))
    keeps_axes = len(shape) == len(output)
    if keeps_axes:
        choices = [tuple(axis for axis, size in enumerate(shape) if size != output[axis])]
    else:
        backwards = range(len(shape))[::-1]
        count = max(len(shape) - len(output), 0)
        choices = [each[::-1] for each in itertools.combinations(backwards, count)]
    for over in filter(None, choices):
        kept = tuple(1 if axis in over else size for axis, size in enumerate(shape))
        rest = tuple(size for axis, size in enumerate(shape) if axis not in over)
        if output != (kept if keeps_axes else rest):
            continue
        data = placeholder("data", shape)
        starts = [[data], [data, _squared(data, axes)]]
        if tuple(inputs[1:2]) == (kept,):
            starts.append(_distances(data, placeholder("mean", kept), axes))
        for stages in starts:
            name = "T_multiply_red" if stages[1:] else "placeholder_red"
            total = _reduced(name, stages[-1], shape, over, keeps_axes=keeps_axes)
            yield [*stages, total, _averaged("T_divide", total)]
            yield [*stages, total]


def _squared(data: Stage, axes: str) -> Stage:
    return compute("T_multiply", data.shape, lambda *at: data(*at) * data(*at), axes)


def _distances(data: Stage, mean: Stage, axes: str) -> list[Stage]:
    def element(*at: Index) -> Expression:
        return data(*at) - mean(*(i % size for i, size in zip(at, mean.shape, strict=True)))

    centred = compute("T_subtract", data.shape, element, axes)
    return [data, mean, centred, _squared(centred, axes)]


def softmaxes(inputs: Sequence[Shape], output: Shape, _: Shape) -> Iterator[list[Stage]]:
    if inputs[0] == output:
        for axis in sorted(range(len(output)), key=lambda axis: (output[axis] == 1, -axis)):
            yield from _softmaxes(placeholder("data", output), axis)


def _softmaxes(data: Stage, axis: int) -> Iterator[list[Stage]]:
    """The plain one, the fast one, which subtracts in a stage of its own, and the logarithm."""
    shape = data.shape
    top = _reduced("T_softmax_maxelem", data, shape, [axis], "max", is_softmax=True)

    def of_row(stage: Stage, at: Sequence[Index]) -> Expression:
        return stage(*at[:axis], *at[axis + 1 :])

    def shifted(*at: Index) -> Expression:
        return data(*at) - of_row(top, at)

    def power(*at: Index) -> Expression:
        return apply("exp", shifted(*at))

    def normalized(powers: Stage) -> list[Stage]:
        total = _reduced("T_softmax_expsum", powers, shape, [axis], is_softmax=True)
        norm = compute("T_softmax_norm", shape, lambda *at: powers(*at) / of_row(total, at))
        return [powers, total, norm]

    yield [data, top, *normalized(compute("T_softmax_exp", shape, power))]
    delta = compute("T_softmax_delta", shape, shifted)
    fast = compute("T_fast_exp", shape, lambda *at: apply("exp", delta(*at)))
    yield [data, top, delta, *normalized(fast)]
    total = _reduced("compute", power, shape, [axis], is_softmax=True)
    logarithm = compute(
        "compute#2", shape, lambda *at: apply("sub", shifted(*at), apply("log", of_row(total, at)))
    )
    yield [data, top, total, logarithm]

"""Bytes as the words that dot products read."""

from collections.abc import Sequence

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.tensor import Shape, Tensor, Window, axes_of, put
from tenset.frontend.translate.slides import Slide
from tenset.program.dots import GROUP
from tenset.program.dtype import UINT8, UINT32, DType
from tenset.program.expression import Expression, apply, bitcast, cast, within
from tenset.program.index import Index
from tenset.program.size import ceil_divide, is_open


def packed(codes: np.ndarray) -> np.ndarray:
    """Along the last axis, which zeros fill up."""
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % GROUP)]
    return np.ascontiguousarray(np.pad(codes, padding)).view(np.uint32)


def words_of(builder: Builder, x: Tensor, axis: int, order: Shape = ()) -> Tensor:
    """Along that axis, which zeros fill up. If they must be copied, then into `order`."""
    if x.is_constant:
        last = builder.shared_constant(packed(np.moveaxis(x.value, axis, -1)))
        return last.transpose([*range(axis), x.rank - 1, *range(axis, x.rank - 1)])
    if words := _in_place(x, axis):
        return words
    length, count = x.shape[axis], ceil_divide(x.shape[axis], GROUP)

    def byte(*at: Index) -> Expression:
        return apply("if", apply("lt", at[axis], length), bitcast(x(*at), UINT8), 0)

    if x.order[-1] == axis and (is_open(length) or length > GROUP):
        longer = builder.compute("copy", put(x.shape, axis, count * GROUP), byte, x.order)
        if words := _in_place(longer, axis):
            return words

    def word(*at: Index) -> Expression:
        places = range(GROUP if is_open(length) else min(length, GROUP))
        return _word([byte(*put(at, axis, at[axis] * GROUP + place)) for place in places])

    return builder.compute("words", put(x.shape, axis, count), word, order or x.order)


def words_of_taps(
    builder: Builder, x: Tensor, slides: Sequence[Slide], fill: Expression
) -> tuple[Tensor, list[Slide]]:
    """For an image of one channel: each pixel with those under the next three taps of a row. They
    are padded already, and the new slides move over them."""
    *others, last = slides
    steps = [
        *others,
        last._replace(kernel=ceil_divide(last.kernel, GROUP), dilation=last.dilation * GROUP),
    ]
    steps = [each._replace(size=each.reach, before=0, after=0) for each in steps]

    def byte(n: Index, c: Index, *at: Index) -> Expression:
        pixel = [index - slide.before for index, slide in zip(at, slides, strict=True)]
        return bitcast(apply("if", within(pixel, x.shape[2:]), x(n, c, *pixel), fill), UINT8)

    def word(*at: Index) -> Expression:
        return _word([byte(*at[:-1], at[-1] + place * last.dilation) for place in range(GROUP)])

    return builder.compute("words", (x.shape[0], 1, *(each.size for each in steps)), word), steps


def bytes_in(words: Tensor, dtype: DType) -> Tensor:
    """The inverse of `words_of` along the last axis, for a contiguous tensor."""
    return Tensor.of(words.window.buffer, (*words.shape[:-1], words.shape[-1] * GROUP), dtype)


def _word(parts: Sequence[Expression]) -> Expression:
    total = cast(parts[0], UINT32)
    for place, part in enumerate(parts[1:], 1):
        total = apply("bit_or", total, apply("shift_left", cast(part, UINT32), 8 * place))
    return total


def _in_place(x: Tensor, axis: int) -> Tensor | None:
    """A view of the same buffer, if each word's bytes lie together there."""
    shape = put(x.shape, axis, x.shape[axis] // GROUP)
    old, new = axes_of(x.shape)[axis], axes_of(shape)[axis]
    if x.data is not None or x.shape[axis] % GROUP != 0 or x.offset.stride(old) != 1:
        return None
    window = x.window
    for sizes, indices in ((window.shape, x.indices), ((window.size,), (x.offset,))):
        *outer, last = (index.substitute({old: Index.of(new) * GROUP}) for index in indices)
        is_apart = all(old not in index.variables for index in indices[:-1])
        if is_apart and sizes[-1] % GROUP == 0 and last % GROUP == Index():
            words = Window(window.buffer, (*sizes[:-1], sizes[-1] // GROUP))
            whole = Tensor(shape, UINT32, UINT32, words, (*outer, last // GROUP))
            return whole.view(shape, lambda *at: at)
    return None

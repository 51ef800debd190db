"""Operators that keep some of a tensor's elements, so that their sizes depend on the data."""

import math

from tenset.frontend.builder import Builder
from tenset.frontend.facts import require
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.elementwise import convert
from tenset.frontend.translate.indices import trusted
from tenset.frontend.translate.natives import COUNT, call, counted, start_of
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import BOOL, INT64
from tenset.program.expression import cast
from tenset.program.natives.elements import type_number
from tenset.program.size import least


def _nonzero(builder: Builder, x: Tensor) -> Tensor:
    """A scalar counts as a vector, as in ONNX Runtime."""
    shape = x.shape or (1,)
    if len(shape) == 1 and x.data is not None and x.data.size == 1 and x.data.all():
        # Old exporters write a range so, and its length must stay the same size.
        return builder.compute("range", (1, *shape), lambda _, i: cast(i, INT64))
    places, count = call(
        builder,
        "nonzero",
        [convert(builder, x, BOOL)],
        [((len(shape), x.size), INT64), COUNT],
        [len(shape), *shape],
    )
    return start_of(builder, places, (len(shape), counted(builder, count, x.size)))


def _rows(site: Site) -> tuple[Tensor, int]:
    """The first input and its axis. Without one, it is flattened."""
    if site.attribute("axis", None) is None:
        return site[0].reshape((site[0].size,)), 0
    return site[0], site.axis()


def _picked(builder: Builder, x: Tensor, places: Tensor, axis: int) -> Tensor:
    """A gather by a vector of places that need no check."""
    shape, x = put(x.shape, axis, places.size), builder.dense(x)
    if not (x.size and places.size):
        return builder.constant(0, x.dtype).broadcast(shape)
    return builder.compute(
        "gather",
        shape,
        lambda *at: x(*put(at, axis, trusted(places(at[axis]), x.shape[axis]))),
        x.order,
    )


def _compress(site: Site) -> Tensor:
    (x, axis), condition = _rows(site), site[1].reshape((site[1].size,))
    places = _nonzero(site.builder, condition.part(0, 0, least(condition.size, x.shape[axis])))
    return _picked(site.builder, x, places.reshape((places.size,)), axis)


def _unique(site: Site) -> list[Tensor]:
    builder, (x, axis) = site.builder, _rows(site)
    require(x.rank > 0, "its input is a scalar")
    length, others = x.shape[axis], put(range(x.rank), axis)
    width = math.prod(put(x.shape, axis))
    firsts, inverse, counts, count, _ = call(
        builder,
        "unique",
        [x.transpose((axis, *others))],
        [*[((length,), INT64)] * 3, COUNT, ((2, length), INT64)],
        [type_number(x.dtype), length, width, int(bool(site.attribute("sorted", 1)))],
    )
    shape = (counted(builder, count, length),)
    firsts, counts = start_of(builder, firsts, shape), start_of(builder, counts, shape)
    return [_picked(builder, x, firsts, axis), firsts, inverse, counts]


TRANSLATORS: dict[str, Translator] = {
    "Compress": _compress,
    "NonZero": lambda site: _nonzero(site.builder, site[0]),
    "Unique": _unique,
}

"""A vector whose lanes lie at fixed distances from one place, read without a gather.

With 4 channels to a group, 8 filters read `x[f // 4 * 4 + 1]`: elements 1, 1, 1, 1, 5, 5, 5, 5 of
one vector. So that is loaded whole, and shuffled.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import tirx

from tenset.program.expression import Expression
from tenset.program.index import Index, Nonlinear, Variable
from tenset.program.size import content, is_open


class Pattern(NamedTuple):
    start: Index  # it has no constant
    offsets: tuple[int, ...]  # of each lane


def pattern_of(offset: Expression, lane: Variable) -> Pattern | None:
    """None unless the lanes are the same distances apart in every iteration, and not evenly."""
    if not isinstance(offset, Index) or offset.stride(lane) is not None:
        return None
    return _pattern(offset, lane)


def _pattern(index: Index, lane: Variable) -> Pattern | None:
    start, offsets = Index(), [index.constant] * lane.extent
    for atom, factor in index.terms:
        own: Pattern | None = Pattern(Index.of(atom), (0,) * lane.extent)
        if atom == lane:
            own = Pattern(Index(), tuple(range(lane.extent)))
        elif isinstance(atom, Nonlinear) and lane in atom.operand.variables:
            own = _divided(atom, lane)
        if own is None:
            return None
        start += own.start * factor
        offsets = [total + each * factor for total, each in zip(offsets, own.offsets, strict=True)]
    offsets = [each + start.constant for each in offsets]
    return None if is_open(*offsets) else Pattern(Index(0, start.terms), tuple(offsets))


def _divided(atom: Nonlinear, lane: Variable) -> Pattern | None:
    """`(min(12*i, 30) + lane) // 3` is `min(12*i, 30) // 3 + lane // 3`, as 3 divides 12 and 30."""
    divisor = atom.constant
    if atom.kind != "//" or is_open(divisor) or not (inner := _pattern(atom.operand, lane)):
        return None
    step = math.gcd(_divisor_of(inner.start), divisor)
    if step == divisor:
        return Pattern(inner.start // divisor, tuple(each // divisor for each in inner.offsets))
    if len({each // step for each in inner.offsets}) == 1:
        return Pattern((inner.start + inner.offsets[0]) // divisor, (0,) * lane.extent)
    return None


def _divisor_of(index: Index) -> int:
    """A number that divides each of its values."""
    divisor = content(index.constant)
    for atom, factor in index.terms:
        own = 1
        if isinstance(atom, Nonlinear) and atom.kind != "//":
            own = math.gcd(_divisor_of(atom.operand), content(atom.constant))
        elif isinstance(atom, Nonlinear) and not is_open(atom.constant):
            whole, rest = divmod(_divisor_of(atom.operand), atom.constant)
            own = 1 if rest else whole
        divisor = math.gcd(divisor, own * content(factor))
    return divisor


def shuffled(pattern: Pattern, size: int, load: Callable[[Index, int], Any]) -> Any:
    """`load` reads so many elements from an offset. None lies outside the tensor's `size`.

    If some number divides both that size and the start, the tensor consists of cells of so many
    elements, and it is safe to read all of a cell that a lane reads.
    """
    start, offsets = pattern
    places = sorted(set(offsets))
    cell = math.gcd(_divisor_of(start), content(size), len(offsets))
    low, high = places[0] // cell * cell, (places[-1] // cell + 1) * cell
    width = min(len(offsets), 1 << (high - low).bit_length() - 1)
    firsts = _covering(places, width, cell, high)
    if len(places) <= len(firsts):
        return _blended(offsets, {place: load(start + place, 1) for place in places})
    positions = {
        first + number: width * count + number
        for count, first in enumerate(firsts)
        for number in range(width)
    }
    vectors = [load(start + first, width) for first in firsts]
    copies = -(-len(offsets) // (width * len(vectors)))  # TVM wants no more lanes out than in
    return tirx.Shuffle(vectors * copies, [positions[each] for each in offsets])


def _covering(places: Sequence[int], width: int, cell: int, end: int) -> list[int]:
    """The starts of few stretches of this width that hold all the places."""
    firsts: list[int] = []
    for place in places:
        if not firsts or place >= firsts[-1] + width:
            firsts.append(min(place // cell * cell, end - width))
    return firsts


def _blended(offsets: Sequence[int], scalars: dict[int, Any]) -> Any:
    """A broadcast is only a load, which leaves the units that shuffle little to do."""
    first, *others = scalars
    count = len(offsets)
    result = _broadcast(scalars[first], count) if others else scalars[first]
    for place in others:
        positions = [lane + count * (each == place) for lane, each in enumerate(offsets)]
        result = tirx.Shuffle([result, _broadcast(scalars[place], count)], positions)
    return result


def _broadcast(scalar: Any, count: int) -> Any:
    """LLVM would make one slower shuffle of two broadcasts and their blend, but for the fence."""
    vector = tirx.Broadcast(scalar, count)
    if not str(scalar.ty.dtype).startswith("float"):
        return vector
    return tirx.call_llvm_pure_intrin(vector.ty, "llvm.arithmetic.fence", vector)

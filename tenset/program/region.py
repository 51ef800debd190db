"""Which part of a tensor some loops touch."""

from collections.abc import Sequence, Set

from tenset.program.expression import Expression
from tenset.program.index import Index, Variable, apply_atom, largest_remainder, linear_sum
from tenset.program.size import greatest, is_at_most, is_open, least


def interval(index: Index, fixed: Set[Variable]) -> tuple[Index, int]:
    """(first, reach): the index is in [first, first + reach] while all but `fixed` vary."""
    firsts, reach = [(Index(index.constant), 1)], 0
    for atom, factor in index.terms:
        if isinstance(atom, Variable):
            first, width = (Index.of(atom), 0) if atom in fixed else (Index(), atom.extent - 1)
        else:
            inner, width = interval(atom.operand, fixed)
            first = apply_atom(atom, inner)
            if width and atom.kind in ("//", "%"):
                wraps = (largest_remainder(inner, atom.constant) + width) // atom.constant
                if atom.kind == "//":
                    width = wraps
                elif wraps:
                    first, width = Index(), atom.constant - 1
            if is_at_most(most := Index.of(atom).range[1] - first.range[0], width):
                width = most
        falling = least(factor, 0) * width
        firsts += [(first, factor), (Index(falling), 1)]
        reach += width * factor - 2 * falling
    return linear_sum(firsts), reach


def window(indices: Sequence[Expression], size: int, fixed: Set[Variable]) -> tuple[Index, int]:
    """(origin, extent) of a stretch of one axis that holds every valid value of `indices`.

    The extent is constant. At an edge the window slides inwards, so it never leaves the tensor.
    Along an open axis it may hang over the end instead, as the tensor may be shorter than it.
    """
    intervals = [interval(index, fixed) for index in indices if isinstance(index, Index)]
    if len(intervals) < len(indices) or len({first.terms for first, _ in intervals}) != 1:
        return Index(), size
    start = least(*(first.constant for first, _ in intervals))
    extent = greatest(*(first.constant + reach for first, reach in intervals)) - start + 1
    origin = Index(start, intervals[0][0].terms).at_least(0)
    if is_at_most(size, extent) or (is_open(size, extent) and not origin.terms):
        return Index(), size
    return origin if is_open(size, extent) else origin.at_most(size - extent), extent

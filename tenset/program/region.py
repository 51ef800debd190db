"""Which part of a tensor some loops touch."""

from collections.abc import Sequence, Set

from tenset.program.expression import Expression
from tenset.program.index import Index, Variable, apply_atom, largest_remainder, linear_sum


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
            width = min(width, Index.of(atom).range[1] - first.range[0])
        firsts.append((first if factor > 0 else first + width, factor))
        reach += width * abs(factor)
    return linear_sum(firsts), reach


def window(indices: Sequence[Expression], size: int, fixed: Set[Variable]) -> tuple[Index, int]:
    """(origin, extent) of a stretch of one axis that holds every valid value of `indices`.

    The extent is constant. At an edge the window slides inwards, so it never leaves the tensor.
    """
    intervals = [interval(index, fixed) for index in indices if isinstance(index, Index)]
    if len(intervals) < len(indices) or len({first.terms for first, _ in intervals}) != 1:
        return Index(), size
    start = min(first.constant for first, _ in intervals)
    extent = max(first.constant + reach for first, reach in intervals) - start + 1
    if extent >= size:
        return Index(), size
    return Index(start, intervals[0][0].terms).at_least(0).at_most(size - extent), extent

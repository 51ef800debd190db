"""Join a product and the softmax of its rows, where those weights must be stored: an attention
whose map is an output. A thread then takes a band of rows through both while it is in cache."""

from collections.abc import Collection, Sequence

from tenset.frontend.fusion import Group
from tenset.program.dtype import FLOAT32
from tenset.program.size import magnitude

_LEAST_SCORES = 1 << 18  # fewer stay in the cache between two kernels


def joined(
    groups: Sequence[Group], stored: Collection[str], _: Collection[str]
) -> list[list[Group]]:
    readers: dict[str, list[Group]] = {}
    for group in groups:
        for buffer in {buffer for draft in group.members for buffer, _ in draft.reads}:
            readers.setdefault(buffer, []).append(group)
    return [
        [first, *own]
        for first in groups
        if (result := first.members[-1].buffer) not in stored
        and len(own := readers.get(result, [])) == 1
        and _is_softmax_of(own[0], first)
    ]


def _is_softmax_of(rows: Group, first: Group) -> bool:
    if not (first.reduction and rows.reduction and rows.reduction.kind == "row"):
        return False
    scores, peak = first.reduction.stage, rows.reduction.stage
    return (
        (scores.name, scores.dtype) == ("batch_matmul", FLOAT32)
        and [each.stage.reducer for each in rows.members if each.kind == "row"] == ["max", "sum"]
        and [axis.extent for axis in peak.reduce_axes] == [scores.shape[-1]]
        and peak.iterations == rows.members[-1].stage.size == scores.size
        and magnitude(scores.size) >= _LEAST_SCORES
    )

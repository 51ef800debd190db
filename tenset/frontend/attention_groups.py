"""Join a product, the reductions along its rows, and the product of their result into one kernel.

That is attention. In one kernel a thread can take a band of rows through all three, and the scores
then never leave its cache.
"""

from collections.abc import Collection, Sequence

from tenset.frontend.fusion import Group
from tenset.program.dtype import FLOAT32


def joined(groups: Sequence[Group], stored: Collection[str]) -> list[list[Group]]:
    """The groups of each kernel, producers first."""
    readers: dict[str, list[Group]] = {}
    for group in groups:
        for buffer in {buffer for draft in group.members for buffer, _ in draft.reads}:
            readers.setdefault(buffer, []).append(group)

    def only_reader(group: Group) -> Group | None:
        result = group.members[-1].buffer
        is_private = result not in stored and len(readers.get(result, ())) == 1
        return readers[result][0] if is_private else None

    chains, taken = {}, set[Group]()
    for first in filter(_is_batch_of_floats, groups):
        rows = only_reader(first)
        last = only_reader(rows) if rows else None
        if rows and last and _is_chain(first, rows, last) and taken.isdisjoint((first, rows, last)):
            chains[last] = [first, rows, last]
            taken.update(chains[last])
    return [chains.get(x, [x]) for x in groups if x in chains or x not in taken]


def _is_batch_of_floats(group: Group) -> bool:
    stage = group.reduction.stage if group.reduction else None
    return stage is not None and stage.name == "batch_matmul" and stage.dtype == FLOAT32


def _is_chain(first: Group, rows: Group, last: Group) -> bool:
    if not (first.reduction and rows.reduction and last.reduction and _is_batch_of_floats(last)):
        return False
    scores = first.reduction.stage
    return (
        rows.reduction.kind == "row"
        and rows.reduction.stage.iterations == rows.members[-1].stage.size == scores.size
        and last.reduction.reads[0][0] == rows.members[-1].buffer
        and last.reduction.stage.reduce_axes[0].extent == scores.shape[-1]
    )

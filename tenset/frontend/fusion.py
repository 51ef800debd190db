"""Decide which stages share a kernel.

Each reduction first takes the longest run of its consumers that leaves a single result. Then each
stage that is left joins its readers, if they are all in one group and it suits them. A group that
is too large to build quickly is cut, and the rest is grouped again.
"""

import heapq
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from tenset.frontend.kernel_limits import cuts_of
from tenset.frontend.ledger import Draft
from tenset.frontend.tensor import Shape, Window, position, simplest
from tenset.program.dtype import UINT32
from tenset.program.expression import Constant, Expression, Load, Operation, rewrite, walk
from tenset.program.graph import Stage, placeholder, uses
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.size import magnitude

_LONGEST_RUN = 256  # that a reduction looks at, or each could look at the whole network


@dataclass(eq=False)
class Group:
    reduction: Draft | None  # the first, where there are several along the same rows
    members: list[Draft] = field(default_factory=list)  # producers first; the last is the result
    followers: set[str] = field(default_factory=set)  # members that take the reduction's shape

    def shape_of(self, stage: Stage) -> tuple[Shape, Shape]:
        """The extents of a follower's axes, and of those that it reduces."""
        assert self.reduction
        shape = self.reduction.stage.shape
        row = tuple(axis.extent for axis in self.reduction.stage.reduce_axes)
        if stage.reduce_axes:
            return shape, row
        return (shape if stage.size == self.reduction.stage.size else shape + row), ()


def exact_indices(load: Load) -> list[Index] | None:
    """None if the load depends on data."""
    indices = [index for index in load.indices if isinstance(index, Index)]
    return indices if len(indices) == len(load.indices) else None


def reshaped(stage: Stage, shape: Shape, over: Shape = ()) -> Stage:
    """The stage that fills the same buffer by other axes."""
    assert stage.body
    axes = placeholder("", shape).axes
    reduce_axes = tuple(Variable(f"k{number}", size) for number, size in enumerate(over))
    values: dict[Variable, Index] = {}
    for old, new in ((stage.axes, axes), (stage.reduce_axes, reduce_axes)):
        values.update(zip(old, unflatten(position(new), (a.extent for a in old)), strict=True))
    here = position(axes + reduce_axes)

    def simplify(load: Load) -> Expression:
        window, indices = Window.of(load), exact_indices(load)
        if indices is None:
            return load
        if window.size == stage.iterations and flatten(indices, window.shape) == here:
            plain = tuple(map(Index.of, axes + reduce_axes))
            return Load(Window(window.buffer, shape + over).name, plain, load.dtype)
        window, simpler = simplest(window, indices)
        return Load(window.name, simpler, load.dtype)

    body = rewrite(stage.body, values, simplify)
    return replace(stage, axes=axes, reduce_axes=reduce_axes, body=body)


def divides_last_axis(stage: Stage) -> bool:
    assert stage.body
    return any(
        isinstance(node, Index) and node.stride(stage.axes[-1]) is None for node in walk(stage.body)
    )


def _can_take(stage: Stage, shape: Shape) -> bool:
    """Whether its loads would still vectorize in that shape."""
    return (
        stage.shape[-1] == shape[-1]
        or divides_last_axis(stage)
        or not divides_last_axis(reshaped(stage, shape))
    )


def _in_step(reader: Stage, load: Load, sizes: Collection[int]) -> bool:
    """Whether each iteration reads its own element, or that of its own row."""
    window, indices = Window.of(load), exact_indices(load)
    if (
        indices is None
        or window.size not in sizes
        or reader.iterations not in sizes
        or magnitude(window.size) > magnitude(reader.iterations)
    ):
        return False
    here = position(reader.axes + reader.reduce_axes) // (reader.iterations // window.size)
    return flatten(indices, window.shape) - here == Index()


def is_scaling(stage: Stage) -> bool:
    match stage.body:
        case Operation("mul" | "div", (Load(), Constant())):
            return True
    return False


def _sizes(reduction: Draft) -> tuple[int, ...]:
    stage = reduction.stage
    return (stage.size, stage.iterations) if reduction.kind == "row" else (stage.size,)


class _Partition:
    def __init__(self, drafts: Mapping[str, Draft], results: Collection[str]) -> None:
        self.results = results
        self.readers: dict[str, list[tuple[Draft, Load]]] = {buffer: [] for buffer in results}
        self.live = []
        for draft in reversed(list(drafts.values())):
            if draft.buffer in self.readers:
                self.live.append(draft)
                for buffer, load in draft.reads:
                    self.readers.setdefault(buffer, []).append((draft, load))
        self.live.reverse()
        self.numbers = {draft.buffer: number for number, draft in enumerate(self.live)}
        self.group_of: dict[str, Group] = {}

    def groups(self) -> list[Group]:
        # Of two convolutions that are added, the later one takes the sum.
        heavy = [draft for draft in reversed(self.live) if draft.kind in ("window", "matmul")]
        for draft in heavy + [draft for draft in self.live if draft.kind == "row"]:
            if draft.buffer not in self.group_of:
                self._grow(draft)
        for draft in reversed(self.live):
            if draft.buffer not in self.group_of:
                self.group_of[draft.buffer] = self._join_readers(draft) or Group(None)
        for draft in self.live:
            self.group_of[draft.buffer].members.append(draft)
        return [
            group
            for draft in self.live
            if (group := self.group_of[draft.buffer]).members[-1] is draft
        ]

    def _grow(self, reduction: Draft) -> None:
        group, draft = Group(reduction), reduction
        run: dict[str, None] = {}
        waiting: list[int] = []
        length = 0
        while True:
            run[draft.buffer] = None
            if not waiting:
                length = len(run)
            if draft.buffer in self.results or len(run) == _LONGEST_RUN:
                break
            for number in {self.numbers[r.buffer] for r, _ in self.readers[draft.buffer]}:
                if number not in waiting:
                    heapq.heappush(waiting, number)
            draft = self.live[heapq.heappop(waiting)]
            if not self._follows(draft, group, run):
                break
        for buffer in list(run)[:length]:
            self.group_of[buffer] = group
            group.followers.add(buffer)
        if reduction.kind != "row":
            group.followers.remove(reduction.buffer)

    def _follows(self, draft: Draft, group: Group, run: Collection[str]) -> bool:
        assert group.reduction
        sizes = _sizes(group.reduction)
        same_rows = draft.kind == "row" and _sizes(draft) == sizes
        return (
            draft.buffer not in self.group_of
            and (draft.kind == "map" or same_rows)
            and all(
                _in_step(draft.stage, load, sizes) for buffer, load in draft.reads if buffer in run
            )
            and (same_rows or _can_take(draft.stage, group.shape_of(draft.stage)[0]))
        )

    def _join_readers(self, draft: Draft) -> Group | None:
        reads, stage = self.readers[draft.buffer], draft.stage
        if draft.buffer in self.results:
            return None
        reader, load = reads[0]
        if any(read.dtype != stage.dtype for _, read in reads):  # its bytes are read as words
            return None
        if stage.dtype == UINT32 and reader.kind == "window" and draft.kind == "map":
            return None  # words of a few channels, which vectorize along the pixels
        if any(each.kind == "routine" for each in (draft, *(other for other, _ in reads))):
            return None
        group = self.group_of[reader.buffer]
        if any(self.group_of[other.buffer] is not group for other, _ in reads):
            return None
        if draft.kind in ("pad", "inner"):
            return group
        if any(other.kind == "inner" for other, _ in reads):
            return None
        if group.reduction and all(other.buffer in group.followers for other, _ in reads):
            assert stage.body
            simple = len(reads) == 1 and not uses(stage.body, "if") and not divides_last_axis(stage)
            if (
                (simple or group.reduction.kind == "row")
                and all(_in_step(r.stage, read, _sizes(group.reduction)) for r, read in reads)
                and _can_take(stage, group.shape_of(stage)[0])
            ):
                group.followers.add(draft.buffer)
                return group
            return None
        if any(other.buffer in group.followers for other, _ in reads):
            return None
        if exact_indices(load) is None or not _can_take(stage, Window.of(load).shape):
            return None
        if len(reads) > 1:
            fits = all(
                r.kind == "map" and _in_step(r.stage, read, [stage.size]) for r, read in reads
            )
        elif reader.kind == "map":  # unless it is broadcast, and would be computed many times
            fits = magnitude(reader.stage.size) <= magnitude(stage.size)
            fits = fits or reader.stage.name == "concat"
        elif reader.kind == "matmul":  # as attention scales its queries and keys
            fits = reader.stage.name == "batch_matmul" and is_scaling(stage)
        else:
            fits = load is reader.reads[0][1]
        return group if fits else None


def partition(drafts: Mapping[str, Draft], results: Collection[str]) -> list[Group]:
    """The groups that compute the buffers in `results`, in an order in which they can run."""
    stored = set(results)
    while True:
        groups = _Partition(drafts, stored).groups()
        if not (cuts := {buffer for group in groups for buffer in cuts_of(group.members)}):
            return groups
        stored |= cuts

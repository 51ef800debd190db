"""The verbs of Ansor's State. Each checks its arguments and writes one step.

A stage is its name, or the te tensor that the task was registered with. A loop is its name, as the
loop nest prints it, its position in the stage, or a te axis that is still whole. A verb that fails
changes nothing.
"""

from collections.abc import Sequence
from typing import Any

from tenset.api.arguments import whole_number
from tenset.api.task import Task, checked_task
from tenset.errors import ProgramError
from tenset.program.graph import ComputeGraph
from tenset.program.replay import Split, replay
from tenset.program.steps import (
    AUTO_UNROLL,
    PREFETCH,
    SHIFT_TAIL,
    Annotation,
    Placement,
    Step,
    Steps,
    frozen_step,
)

StageName = Any  # a string or a te tensor
LoopName = Any  # a string, a position or a te axis
_GPU_THREADS = {  # Ansor's numbers
    "vthread": 4,
    "blockIdx.x": 5,
    "threadIdx.x": 6,
    "blockIdx.y": 7,
    "threadIdx.y": 8,
    "blockIdx.z": 9,
    "threadIdx.z": 10,
}


def named(loop: LoopName) -> str | int:
    return str(loop.var.name) if hasattr(loop, "dom") else loop


def _listed(values: Any) -> list[Any]:
    """One value may stand for a list of one."""
    return list(values) if hasattr(values, "__iter__") and not isinstance(values, str) else [values]


class Schedule:
    def __init__(self, task: Task) -> None:
        self._task = checked_task(task)
        self._restart(task._graph, ())

    def _restart(self, graph: ComputeGraph, steps: Steps) -> None:
        """`graph` is the task's own, or a variant of it."""
        self._graph, self._plans = graph, replay(graph, steps)
        self._steps = tuple(map(frozen_step, steps))

    @property
    def task(self) -> Task:
        return self._task

    @property
    def steps(self) -> tuple[Step, ...]:
        """As a log holds them."""
        return self._steps

    @property
    def stages(self) -> list[str]:
        """Producers come first, and inputs count."""
        return [plan.stage.name for plan in self._plans]

    def loops(self, stage: StageName) -> list[str]:
        """Outermost first, with those of one iteration, which the loop nest does not print."""
        return [loop.name for loop in self._plans[self._position(stage)].loops]

    def split(
        self,
        stage: StageName,
        loop: LoopName,
        lengths: int | Sequence[int],
        inner_to_outer: bool = True,
    ) -> list[str]:
        """`for i in 64` becomes `for i.0 in 2: for i.1 in 4: for i.2 in 8` with lengths [4, 8].

        Without `inner_to_outer` the lengths are those of the outer loops. Returns the new loops.
        """
        number, at = self._unmarked(stage, loop)
        plan = self._plans[number]
        lengths = [whole_number("a split's length", length) for length in _listed(lengths)]
        # As in Ansor, 0 stands for an extent that depends on the consumer's loops.
        extent = 0 if plan.attached_to else plan.extents(plan.stage.shape)[plan.loops[at]]
        self._add("SP", number, at, extent, lengths, int(bool(inner_to_outer)))
        return self.loops(stage)[at : at + len(lengths) + 1]

    def follow_split(self, stage: StageName, loop: LoopName, step: int, parts: int) -> list[str]:
        """Split into `parts` + 1 loops, of which the first `parts` are those of `steps[step]`."""
        number, at = self._unmarked(stage, loop)
        parts = whole_number("parts", parts)
        self._add("FSP", number, at, self._step_number(step), parts)
        return self.loops(stage)[at : at + parts + 1]

    def follow_fused_split(
        self,
        stage: StageName,
        loop: LoopName,
        steps: Sequence[int],
        level: int,
        inner_to_outer: bool = True,
    ) -> list[str]:
        """Split in two, by the product of the `level`-th lengths of some earlier splits."""
        number, at = self._unmarked(stage, loop)
        sources = list(map(self._step_number, _listed(steps)))
        level = whole_number("level", level, 0)
        self._add("FFSP", number, at, sources, level, int(bool(inner_to_outer)))
        return self.loops(stage)[at : at + 2]

    def reorder(self, stage: StageName, order: Sequence[LoopName]) -> None:
        """`order` has all of the stage's loops, outermost first."""
        positions = [self._find(stage, loop)[1] for loop in _listed(order)]
        if sorted(positions) != list(range(len(self.loops(stage)))):
            raise ProgramError(f"reorder takes each of these loops once: {self.loops(stage)}")
        self._add("RE", self._computed(stage), positions)

    def fuse(self, stage: StageName, loops: Sequence[LoopName]) -> str:
        """`for i in 4: for j in 8` becomes `for i@j@ in 32`. Returns the new loop."""
        number = self._computed(stage)
        positions = [self._unmarked(stage, loop)[1] for loop in _listed(loops)]
        if not positions and self.loops(stage):
            raise ProgramError(f"fuse needs some neighbours among {self.loops(stage)}")
        if len({self._plans[number].loops[at].reduces for at in positions}) > 1:
            raise ProgramError("a reduction's loop can be fused only with another of its kind")
        self._add("FU", number, positions)
        return self.loops(stage)[min(positions, default=0)]

    def unroll(self, stage: StageName, loop: LoopName) -> None:
        self._add("AN", *self._unmarked(stage, loop), int(Annotation.UNROLL))

    def vectorize(self, stage: StageName, loop: LoopName) -> None:
        """The loop must be the stage's innermost, so reorder first."""
        number, at = self._spatial(stage, loop)
        plan = self._plans[number]
        extents = plan.extents(plan.stage.shape)
        if inner := [each.name for each in plan.loops[at + 1 :] if extents[each] > 1]:
            raise ProgramError(f"only the innermost loop vectorizes; move {inner} outside {loop!r}")
        self._add("AN", number, at, int(Annotation.VECTORIZE))

    def parallel(self, stage: StageName, loop: LoopName) -> None:
        self._add("AN", *self._spatial(stage, loop), int(Annotation.PARALLEL))

    def bind(self, stage: StageName, loop: LoopName, thread: str) -> None:
        """To a GPU's "blockIdx.x", "threadIdx.y", "vthread" and so on."""
        if thread not in _GPU_THREADS:
            raise ProgramError(f"there is no thread {thread!r}; use {', '.join(_GPU_THREADS)}")
        self._add("AN", *self._unmarked(stage, loop), _GPU_THREADS[thread])

    def pragma(self, stage: StageName, loop: LoopName, text: str) -> None:
        """One of "auto_unroll_max_step$N", "shift_tail" and "prefetch"."""
        number, at = self._find(stage, loop)
        plan, (name, _, limit) = self._plans[number], str(text).partition("$")
        if text == SHIFT_TAIL:
            inner = [each.inner for each in plan.relations if isinstance(each, Split)]
            if plan.stage.reduce_axes or plan.loops[at] not in inner:
                raise ProgramError(
                    f"{text} is for a split's inner loop, in a stage with no reduction"
                )
        elif text == PREFETCH:
            if not plan.loops[at].reduces:
                raise ProgramError(f"{text} is for a reduction's loop, and {loop!r} is none")
        elif name != AUTO_UNROLL or not limit.isdecimal():
            raise ProgramError(
                f"there is no pragma {text!r}; use {AUTO_UNROLL}$N, {SHIFT_TAIL} or {PREFETCH}"
            )
        self._add("PR", number, at, text)

    def storage_align(self, stage: StageName, loop: LoopName, factor: int, offset: int) -> None:
        """Kept as a step. On a CPU it changes nothing, as the backend pads rows itself."""
        sizes = whole_number("factor", factor), whole_number("offset", offset, 0)
        self._add("SA", *self._find(stage, loop), *sizes)

    def compute_at(self, stage: StageName, consumer: StageName, loop: LoopName) -> None:
        """Inside a loop of `consumer`, compute the part of `stage` that one iteration reads."""
        number, (reader, at) = self._movable(stage), self._find(consumer, loop)
        source, target = (self._plans[each].stage.name for each in (number, reader))
        readers: set[str] = set()
        for plan in self._plans:
            if {source, *readers}.intersection(plan.stage.producers):
                readers.add(plan.stage.name)
        if target not in readers:
            raise ProgramError(f"{target} does not read {source}; compute it at one that does")
        self._add("CA", number, reader, at)

    def compute_inline(self, stage: StageName) -> None:
        """The stage's expression takes the place of each read of it."""
        self._add("CI", self._movable(stage))

    def compute_root(self, stage: StageName) -> None:
        """Undoes `compute_at` and `compute_inline`."""
        self._add("CR", self._position(stage))

    def cache_read(self, stage: StageName, scope: str, readers: Sequence[StageName]) -> str:
        """Adds a copy of the stage, which `readers` then read. Returns the copy."""
        number, positions = self._position(stage), list(map(self._position, _listed(readers)))
        if not positions:
            raise ProgramError("cache_read needs the stages that are to read the copy")
        self._add("CHR", number, scope, positions)
        return self.stages[number + 1]

    def cache_write(self, stage: StageName, scope: str = "local") -> str:
        """Adds a stage that does the work, and leaves this one to copy from it. Returns the new."""
        number = self._computed(stage)
        plan, fresh = self._plans[number], self._plans[number].roots
        if plan.loops != fresh or plan.attached_to or any(loop.annotation for loop in fresh):
            raise ProgramError(f"cache_write would undo the steps on {plan.name}; call it first")
        self._add("CHW", number, scope)
        return self.stages[number]

    def rfactor(self, stage: StageName, loop: LoopName, axis: int) -> str:
        """Adds a stage of partial results, with a reduction's `loop` as its `axis`. Returns it."""
        number, at = self._find(stage, loop)
        self._add("RF", number, at, whole_number("axis", axis, 0))
        return self.stages[number]

    def _add(self, *step: Any) -> None:
        steps = (*self._steps, frozen_step(step))
        try:
            replay(self._graph, steps, self._plans)
        except ProgramError as error:
            self._restart(self._graph, self._steps)
            cause = error.__cause__ or error
            raise ProgramError(f"stage {self.stages[step[1]]}: {cause}") from None
        self._steps = steps

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets plans of its own, as verbs change them in place."""
        return vars(self) | {"_plans": replay(self._graph, self._steps)}

    def _step_number(self, step: int) -> int:
        return whole_number("an earlier step's number", step, 0)

    def _position(self, stage: StageName) -> int:
        is_tensor = hasattr(stage, "value_index")
        name = self._task._stage_names.get((stage.op, stage.value_index)) if is_tensor else stage
        for names in (self.stages, [plan.name for plan in self._plans]):  # rfactor renames
            if name in names:
                return names.index(name)
        given = f"for this tensor {stage.name}" if is_tensor else repr(stage)
        raise ProgramError(f"there is no stage {given}; the stages are {', '.join(self.stages)}")

    def _computed(self, stage: StageName) -> int:
        plan = self._plans[number := self._position(stage)]
        if plan.stage.body is None:
            raise ProgramError(f"{plan.name} is an input; cache_read gives a copy to schedule")
        if plan.placement == Placement.INLINED:
            raise ProgramError(f"{plan.name} is inlined; compute_root gives it its loops back")
        return number

    def _movable(self, stage: StageName) -> int:
        name = self.stages[number := self._position(stage)]
        if name in self._graph.arguments:
            raise ProgramError(
                f"{name} is an input or the output, and stays at the root; "
                "cache_read and cache_write give a stage that can move"
            )
        return number

    def _find(self, stage: StageName, loop: LoopName) -> tuple[int, int]:
        """The positions of the stage and of its loop."""
        number, names, loop = self._computed(stage), self.loops(stage), named(loop)
        if not isinstance(loop, str):
            return number, whole_number("a loop that is not a name", loop, 0, len(names) - 1)
        if names.count(loop) != 1:
            several = f"several loops {loop!r}; give a position in"
            cause = several if loop in names else f"no loop {loop!r}; its loops are"
            raise ProgramError(f"{self.stages[number]} has {cause} {names}")
        return number, names.index(loop)

    def _unmarked(self, stage: StageName, loop: LoopName) -> tuple[int, int]:
        """A second annotation, a split or a fuse would drop the first without a word."""
        number, at = self._find(stage, loop)
        if self._plans[number].loops[at].annotation:
            raise ProgramError(
                f"loop {loop!r} is already unrolled, vectorized, parallel or bound; "
                "do one of those to a loop, after its splits and fuses"
            )
        return number, at

    def _spatial(self, stage: StageName, loop: LoopName) -> tuple[int, int]:
        number, at = self._unmarked(stage, loop)
        if self._plans[number].loops[at].reduces:
            raise ProgramError(f"{loop!r} is a reduction's loop; rfactor makes an axis of it")
        return number, at

"""What steps tell about the graph that they were written for, and whether they fit a given one."""

from typing import NamedTuple

from tenset.errors import ProgramError
from tenset.program.graph import ComputeGraph
from tenset.program.replay import replay
from tenset.program.steps import AUTO_UNROLL, Placement, Steps
from tenset.records.relay.epilogue import ELEMENTWISE, INLINED, INPUT, REDUCTION

MAX_STAGES = 64


class Clues(NamedTuple):
    outline: str  # a letter for each stage
    extents: tuple[int, ...]  # of the loops that were split, in the first stage that had any


def clues_in(steps: Steps) -> Clues | None:
    """Ansor schedules every stage that is no input, and gives each reduction a limit to unroll."""
    origins = list(range(MAX_STAGES))  # of each stage; -1 is a copy that CHR made
    kinds: dict[int, str] = {}
    splits: dict[int, list[int]] = {}
    for step in steps:
        match step:
            case [str(name), int(position), *rest] if 0 <= position < len(origins):
                stage = origins[position]
            case _:
                return None
        if name in ("CHR", "CHW", "RF"):
            origins.insert(position + 1, -1 if name == "CHR" else stage)
        if name == "RF" or (name == "PR" and rest and str(rest[-1]).startswith(AUTO_UNROLL)):
            kinds[stage] = REDUCTION
        elif name != "CHR":
            kinds.setdefault(stage, INLINED if name == "CI" else ELEMENTWISE)
        if name == "SP" and rest[1:] and type(rest[1]) is int and rest[1] > 0:
            splits.setdefault(stage, []).append(rest[1])
    outline = "".join(kinds.get(stage, INPUT) for stage in range(max(kinds, default=-1) + 1))
    split = [stage for stage in sorted(splits) if kinds[stage] == REDUCTION] or [*splits]
    return Clues(outline, tuple(splits[split[0]]) if split else ()) if outline else None


def fits(graph: ComputeGraph, steps: Steps) -> bool:
    try:
        replay(graph, steps)
        return has_extents(graph, steps)
    except (ProgramError, KeyError):  # a damaged step may hold a JSON object
        return False


def has_extents(graph: ComputeGraph, steps: Steps) -> bool:
    """Whether each split finds a loop of the extent that it states. 0 stands for any."""
    for number, step in enumerate(steps):
        match step:
            case ["SP", stage, loop, extent, *_] if extent:
                plan = replay(graph, steps[:number])[stage]
                is_whole = plan.placement == Placement.ROOT  # else it depends on the consumer
                if is_whole and plan.extents(plan.stage.shape)[plan.loops[loop]] != extent:
                    return False
    return True

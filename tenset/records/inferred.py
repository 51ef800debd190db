"""A task's compute graph from its key and its records, for logs that have no task file."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from tenset.errors import ProgramError
from tenset.program.graph import ComputeGraph
from tenset.program.nest import loop_nest
from tenset.program.steps import Steps
from tenset.records.inferred_steps import clues_in, fits
from tenset.records.record import RecordError, canonical_key, log_lines, parse_record
from tenset.records.relay.candidates import MAX_RANK, candidates, shapes_in
from tenset.records.relay.epilogue import ELEMENTWISE, INLINED, INPUT
from tenset.records.relay.functions import function_candidates
from tenset.records.tenset_tasks import PickledTask

SAMPLE_SIZE = 16  # records of a key
_MAX_STEPS = 256
_MAX_LINE_BYTES = 1 << 14
_MAX_INPUTS = 10
_MAX_READINGS = 512  # of a flat key as shapes
_MAX_CANDIDATES = 32


@dataclass(frozen=True)
class InferredTask(PickledTask):
    """Stands in for the task that a task file would have had. `tensors` is the graph's digest."""

    inferred: ComputeGraph = field(repr=False)

    @property
    def graph(self) -> ComputeGraph:
        return self.inferred


def sample_lines(log: Path, is_known: Callable[[str], bool]) -> dict[str, list[bytes]]:
    """The first records of each canonical key that is not known, unparsed to keep them small."""
    samples: dict[str, list[bytes]] = {}
    done: set[bytes] = set()  # how the lines start that need no parsing any more
    for _, line in log_lines(log):
        start = line[: line.find(b"[[]")]
        if start not in done and len(line) <= _MAX_LINE_BYTES:
            with suppress(RecordError):
                key = canonical_key(parse_record(line).key)
                if not is_known(key) and len(samples.setdefault(key, [])) < SAMPLE_SIZE:
                    samples[key].append(line)
                elif b"[[]" in line:
                    done.add(start)
    return samples


def infer_task(lines: Sequence[bytes]) -> InferredTask | None:
    records = [parse_record(line) for line in lines]
    graph = infer_graph(records[0].key, [record.steps for record in records]) if records else None
    return InferredTask(records[0].key, 1, graph.digest, graph) if graph else None


def infer_graph(key: str, programs: Sequence[Steps]) -> ComputeGraph | None:
    """The likeliest of the graphs that most programs fit, if that is more than half of them."""
    found = [(steps, clues_in(steps)) for steps in programs if len(steps) <= _MAX_STEPS]
    sound = [(steps, clues) for steps, clues in found if clues]
    if not sound:
        return None
    outlines = [clues.outline for _, clues in sound]
    usual = Counter(each.replace(INLINED, ELEMENTWISE) for each in outlines).most_common(1)[0][0]
    alike = [each for each in outlines if each.replace(INLINED, ELEMENTWISE) == usual]
    outline = "".join(min(kinds) for kinds in zip(*alike, strict=True))  # inlined only if always
    splits = Counter(clues.extents for _, clues in sound if clues.extents)
    extents = splits.most_common(1)[0][0] if splits else ()

    best, allowed_misfits = None, (len(sound) - 1) // 2
    for graph in itertools.islice(_candidates(key, outline, extents), _MAX_CANDIDATES):
        misfits = (steps for steps, _ in sound if not _makes_a_nest(graph, steps))
        count = len(list(itertools.islice(misfits, allowed_misfits + 1)))
        if count == 0:
            return graph
        if count <= allowed_misfits:
            best, allowed_misfits = graph, count - 1
    return best


def _makes_a_nest(graph: ComputeGraph, steps: Steps) -> bool:
    try:
        return fits(graph, steps) and bool(loop_nest(graph, steps))
    except ProgramError:
        return False


def _candidates(key: str, outline: str, extents: tuple[int, ...]) -> Iterator[ComputeGraph]:
    try:
        name, *arguments = orjson.loads(key)
    except (TypeError, ValueError):
        return
    inputs = outline.count(INPUT)
    if not isinstance(name, str) or not 0 < inputs <= _MAX_INPUTS:
        return
    if all(isinstance(each, list) and _are_sizes(each) for each in arguments):
        shapes = [tuple(each) for each in arguments]
        if shapes and shapes[-1] and max(map(len, shapes)) <= MAX_RANK:
            yield from candidates(shapes, outline, extents)
    elif _are_sizes(arguments):
        for shapes in itertools.islice(shapes_in(tuple(arguments), inputs), _MAX_READINGS):
            yield from candidates(shapes, outline, extents)
    numbers = [each for each in arguments if each != "float32"]
    if all(type(each) is int for each in numbers):
        yield from function_candidates(numbers, outline, extents)


def _are_sizes(values: list) -> bool:
    return all(type(value) is int and 0 < value < 1 << 31 for value in values)

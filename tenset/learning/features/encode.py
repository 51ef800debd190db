"""Steps as the integers that `loops.py` replays. This runs in Python for every step of a dataset.

A step may hold any JSON value. `struct` and `array` take only integers, so all go through them.
"""

import math
import struct
from array import array

from tenset.program.steps import (
    AUTO_UNROLL,
    JOBS,
    MAX_ITERATORS,
    MAX_STEPS,
    PREFETCH,
    QUERY_TILE,
    RUNNING_SOFTMAX,
    SHIFT_TAIL,
    Step,
    Steps,
    frozen_step,
)

SPLIT, REORDER, FUSE, ANNOTATE, UNROLL_LIMIT, SHIFT, FETCH, ATTACH, ROOT, INSERT = range(10)
KEYS, QUERIES, JOB_COUNT = range(10, 13)
ADDING_STEPS = ("CHW", "CHR", "RF")
_PRAGMAS = {AUTO_UNROLL: UNROLL_LIMIT, SHIFT_TAIL: SHIFT, PREFETCH: FETCH}
_PRAGMAS |= {RUNNING_SOFTMAX: KEYS, QUERY_TILE: QUERIES, JOBS: JOB_COUNT}
MALFORMED = "malformed step"
TOO_LONG = f"over {MAX_STEPS} steps"

# (kind, stage, count, operands...) for each step as int32, and the structural steps; or why not.
Encoded = tuple[bytes, tuple] | str


def encode(steps: Steps) -> Encoded:
    try:
        return TOO_LONG if len(steps) > MAX_STEPS else _encode(steps)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error):
        return MALFORMED


def _encode(steps: Steps) -> Encoded:
    words: list[int] = []
    structure: list[tuple] = []
    inlined: list[int] = []
    for number, step in enumerate(steps):
        kind = step[0]
        if kind == "SP":
            _, stage, loop, _, lengths, from_inner = step
            words += (SPLIT, stage, 2 + len(lengths), loop, from_inner)
            words += lengths
        elif kind == "AN":
            _, stage, loop, annotation = step
            words += (ANNOTATE, stage, 2, loop, annotation)
        elif kind == "FSP":
            _, stage, loop, source, parts = step
            lengths = _lengths(steps, source, number)
            if not 1 <= parts <= len(lengths) + 1:
                raise ValueError("too many parts")
            rest = lengths[parts - 1 :]
            sum(rest)  # refuses text and lists, which a product would repeat
            words += (SPLIT, stage, 2 + parts, loop, 1, *lengths[: parts - 1], math.prod(rest))
        elif kind == "FFSP":
            lengths, from_inner = _followed(steps, number)
            words += (SPLIT, step[1], 2 + len(lengths), step[2], from_inner)
            words += lengths
        elif kind == "RE" or kind == "FU":
            _, stage, loops = step
            words += (REORDER if kind == "RE" else FUSE, stage, len(loops))
            words += loops
        elif kind == "CA" or kind == "CR":
            stage = step[1]
            words += (ATTACH, stage, 2, step[2], step[3]) if kind == "CA" else (ROOT, stage, 0)
            if stage in inlined:
                structure.append(("CR", stage))
        elif kind == "CI":
            _, stage = step
            words += (ROOT, stage, 0)
            structure.append(("CI", stage))
            inlined.append(stage)
        elif kind == "PR":
            _, stage, loop, text = step
            name, _, value = text.partition("$")
            if name in _PRAGMAS:
                words += (_PRAGMAS[name], stage, 2, loop, int(value or 1))
        elif kind in ADDING_STEPS:
            stage, is_after = step[1], kind == "CHR"
            if kind == "RF":
                structure += _shaping_steps(steps, number)
                array("i", step[2:])
            elif is_after:
                array("i", list(step[3]))
            structure.append(frozen_step(step))
            words += (INSERT, stage, 1, is_after)
            inlined = [each + (each >= stage + is_after) for each in inlined]
        elif kind != "SA":
            raise ValueError("there is no such step")
    return struct.pack(f"{len(words)}i", *words), tuple(structure)


def _followed(steps: Steps, number: int) -> tuple[list[int], int]:
    """The lengths and the direction of the plain split that an FSP or FFSP stands for."""
    step = steps[number]
    if step[0] == "FSP":
        _, _, _, source, parts = step
        lengths = _lengths(steps, source, number)
        if not 1 <= parts <= len(lengths) + 1:
            raise ValueError("too many parts")
        return [*lengths[: parts - 1], math.prod(array("i", lengths[parts - 1 :]))], 1
    _, _, _, sources, level, from_inner = step
    if level < 0 or len(sources) > MAX_ITERATORS:
        raise ValueError("no such level, or too many splits")
    followed = [_lengths(steps, source, number)[level] for source in sources]
    return [math.prod(array("i", followed))], from_inner


def _lengths(steps: Steps, source: int, number: int) -> list[int]:
    if not 0 <= source < number or steps[source][0] != "SP":
        raise ValueError("it follows no split")
    if len(lengths := steps[source][4]) > MAX_ITERATORS or type(lengths) is str:
        raise ValueError("too many lengths")
    return lengths


def _shaping_steps(steps: Steps, number: int) -> list[tuple]:
    """The steps that made the loops of an rfactor's stage, by the position that it has now."""
    found: list[Step] = []
    stage = then = steps[number][1]
    for earlier in reversed(range(number)):
        kind, position, *operands = steps[earlier]
        if kind in ADDING_STEPS:
            added = position + (kind == "CHR")
            if then == added or (then == added + 1 and kind != "CHR"):
                break  # its loops started afresh here
            then -= then > added
        elif position == then and kind in ("FSP", "FFSP"):
            found.append(("SP", stage, operands[0], 0, *_followed(steps, earlier)))
        elif position == then and kind in ("SP", "FU", "RE"):
            found.append((kind, stage, *operands))
    return [frozen_step(step) for step in reversed(found)]

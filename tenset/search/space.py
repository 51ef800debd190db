"""All the programs that the sketch rules can write for a task."""

import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tenset.program.machine import Machine
from tenset.program.operators.blocked import is_relaid
from tenset.program.task import DIRECT, Program, Task
from tenset.search.candidate import Candidate
from tenset.search.gpu.rules import GPU_RULES
from tenset.search.presumed import Presuming
from tenset.search.rules import RULES
from tenset.search.rules.rows import generic_sketch
from tenset.search.sketch import Option
from tenset.search.writer import Writer

_GPU_EFFORT = 0.5  # its programs take far longer to score, and have few choices


class Space:
    def __init__(self, task: Task, machine: Machine, seed: int) -> None:
        self.narrowed: Callable[[str, Sequence[Any]], Sequence[Any]] | None = None  # the options
        self._task, self._random = task, random.Random(f"{seed} {task.graph.digest}")
        self.effort = _GPU_EFFORT if machine.gpu else 1  # of a search in it
        self._sketches = {
            (variant, name): sketch
            for variant, graph in task.variants.items()
            if variant == DIRECT or not is_relaid(graph)
            for name, rule in (GPU_RULES if machine.gpu else RULES).items()
            if (sketch := rule(graph, machine))
        }
        self.is_generic = not self._sketches
        if self.is_generic:
            self._sketches[DIRECT, "generic"] = generic_sketch(task.graph, machine)
        self.kinds = tuple(self._sketches)

    def sample(self, given: Mapping[str, Any] | None = None, is_near: bool = False) -> Candidate:
        """Choices that are not given are made at random. So are those that are no longer possible,
        unless with `is_near` the nearest size takes their place."""
        choices: dict[str, Hashable] = {}
        inherited, uniform = given or {}, self._random.random

        def choose(name: str, options: Sequence[Option]) -> Option:
            options = self.narrowed(name, options) if self.narrowed else options
            if len(options) == 1:
                return options[0]
            choice = inherited.get(name)
            if choice is None or choice not in options:
                nearest = is_near and _nearest(choice, options)
                choice = nearest or options[int(uniform() * len(options))]
            choices[name] = choice
            return choice

        variant, rule = choose("sketch", self.kinds)
        writer = Writer(self._task.variants[variant])
        self._sketches[variant, rule](writer, choose)
        return Candidate(Program(variant, tuple(writer.steps)), choices)

    def presumed(self) -> list[Candidate]:
        """See presumed.py."""
        return [
            self.sample({"sketch": kind, **sketch.choices})
            for kind, sketch in self._sketches.items()
            if isinstance(sketch, Presuming)
        ]

    def options_at(self, candidate: Candidate, name: str) -> Sequence[Any]:
        """Those that one of its choices had."""
        met: dict[str, Sequence[Any]] = {}
        narrowed, self.narrowed = self.narrowed, lambda name, options: met.setdefault(name, options)
        self.sample(candidate.choices)
        self.narrowed = narrowed
        return met.get(name, ())

    def mutate(self, parent: Candidate) -> Candidate:
        kept = dict(parent.choices)
        for name in self._random.sample(
            list(kept), min(len(kept), self._random.choice((1, 2, 2, 3)))
        ):
            del kept[name]
        return self.sample(kept)


def _nearest(choice: Any, options: Sequence[Any]) -> Any:
    """Of lengths, or tuples of them, by their ratios. The last of a tuple counts most."""
    if np.asarray(choice).dtype.kind != "i":
        return None
    gaps = np.abs(np.log1p(options) - np.log1p(choice)).reshape(len(options), -1)
    return options[int(np.argmin(gaps @ np.arange(1, gaps.shape[1] + 1) ** 2))]

"""All the programs that the sketch rules can write for a task."""

import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tenset.program.machine import Machine
from tenset.program.operators.blocked import is_relaid
from tenset.program.task import DIRECT, Program, Task
from tenset.search.candidate import Candidate
from tenset.search.rules import RULES
from tenset.search.rules.rows import generic_sketch
from tenset.search.sketch import Option
from tenset.search.writer import Writer


class Space:
    def __init__(self, task: Task, machine: Machine, seed: int) -> None:
        self.narrowed: Callable[[str, Sequence[Any]], Sequence[Any]] | None = None  # the options
        self._task, self._random = task, random.Random(f"{seed} {task.graph.digest}")
        self._sketches = {
            (variant, name): sketch
            for variant, graph in task.variants.items()
            if variant == DIRECT or not is_relaid(graph)
            for name, rule in RULES.items()
            if (sketch := rule(graph, machine))
        }
        self.is_generic = not self._sketches
        if self.is_generic:
            self._sketches[DIRECT, "generic"] = generic_sketch(task.graph, machine)
        self._kinds = tuple(self._sketches)

    def sample(self, given: Mapping[str, Any] | None = None) -> Candidate:
        """Choices that are not given, or no longer possible, are made at random."""
        choices: dict[str, Hashable] = {}
        inherited, uniform = given or {}, self._random.random

        def choose(name: str, options: Sequence[Option]) -> Option:
            options = self.narrowed(name, options) if self.narrowed else options
            if len(options) == 1:
                return options[0]
            choice = inherited.get(name)
            if choice is None or choice not in options:
                choice = options[int(uniform() * len(options))]
            choices[name] = choice
            return choice

        variant, rule = choose("sketch", self._kinds)
        writer = Writer(self._task.variants[variant])
        self._sketches[variant, rule](writer, choose)
        return Candidate(Program(variant, tuple(writer.steps)), choices)

    def mutate(self, parent: Candidate) -> Candidate:
        kept = dict(parent.choices)
        for name in self._random.sample(
            list(kept), min(len(kept), self._random.choice((1, 2, 2, 3)))
        ):
            del kept[name]
        return self.sample(kept)

"""A template's configs, numbered without being listed: each knob is one digit of the number."""

import math
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tenset.errors import TensetError
from tenset.program.graph import ComputeGraph
from tenset.program.task import Program
from tenset.templates.config_log import ConfigRecord
from tenset.templates.knobs import Knob


class ConfigSpace:
    """The first knob changes fastest, as in AutoTVM."""

    def __init__(self, knobs: Mapping[str, Knob]) -> None:
        self.knobs = dict(knobs)
        self.sizes = [knob.size for knob in knobs.values()]
        self.size = math.prod(self.sizes)
        if self.size > sys.maxsize:
            raise TensetError(f"the space has over {sys.maxsize:.0e} configs; use fewer options")

    def digits(self, number: int) -> list[int]:
        digits = []
        for size in self.sizes:
            number, digit = divmod(number, size)
            digits.append(digit)
        return digits

    def number(self, digits: Sequence[int]) -> int:
        number = 0
        for size, digit in zip(self.sizes[::-1], digits[::-1], strict=True):
            number = number * size + digit
        return number

    def values(self, number: int) -> dict[str, Any]:
        pairs = zip(self.knobs.items(), self.digits(number), strict=True)
        return {name: knob.value(digit) for (name, knob), digit in pairs}

    def logged(self, number: int) -> list[tuple[str, str, Any]]:
        return [(name, self.knobs[name].kind, value) for name, value in self.values(number).items()]

    def find(self, logged: Sequence[Sequence[Any]], defaults: int | None = None) -> int | None:
        """A log's config by its values, since its number is of the space as it was then.

        With `defaults`, that config supplies the knobs that the log lacks, if it has any of ours.
        """
        given = {name: (kind, value) for name, kind, value in logged}
        if set(given) != set(self.knobs) and (defaults is None or not set(given) & set(self.knobs)):
            return None
        digits = self.digits(defaults or 0)
        for at, (name, knob) in enumerate(self.knobs.items()):
            if name in given:
                kind, value = given[name]
                if kind != knob.kind or (digit := knob.position(value)) is None:
                    return None
                digits[at] = digit
        return self.number(digits)

    def features(self, number: int) -> list[float]:
        pairs = zip(self.knobs.values(), self.digits(number), strict=True)
        return [each for knob, digit in pairs for each in knob.numbers(digit)]

    def neighbour(self, number: int, generator: random.Random) -> int:
        """Another value for one knob."""
        digits = self.digits(number)
        if free := [at for at, size in enumerate(self.sizes) if size > 1]:
            (at,) = generator.choices(free, [math.log(self.sizes[at]) for at in free])
            digits[at] = (digits[at] + generator.randrange(1, self.sizes[at])) % self.sizes[at]
        return self.number(digits)


class Instance(NamedTuple):
    program: Program  # hashable
    graph: ComputeGraph  # of the program's variant


@dataclass(frozen=True)
class Template:
    """A template for one task. The first three are how AutoTVM's log names the task."""

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    space: ConfigSpace
    write: Callable[[Mapping[str, Any]], Instance]  # from the knobs' values

    def instantiate(self, number: int) -> Instance:
        """Raises InstantiationError."""
        return self.write(self.space.values(number))

    def record(
        self,
        number: int,
        target: str,
        costs: Sequence[float],
        error: int,
        seconds: float,
        timestamp: float,
    ) -> ConfigRecord:
        task = target, self.name, self.args, self.kwargs
        return ConfigRecord(
            *task, number, self.space.logged(number), costs, error, seconds, timestamp
        )

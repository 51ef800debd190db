"""Presumed programs: those that a rule expects to win, where a short search would seldom find them.

One is measured before any other of its task, and is the first choice where nothing is measured.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from tenset.search.sketch import Choose, Sketch
from tenset.search.writer import Writer


@dataclass(frozen=True)
class Presuming:
    """A sketch, and its choices for that program. Any that it leaves out are made at random."""

    sketch: Sketch
    choices: Mapping[str, Hashable]

    def __call__(self, writer: Writer, choose: Choose) -> None:
        self.sketch(writer, choose)

"""Stream the records of many logs, and count the lines that are none."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tenset.errors import TensetError
from tenset.records.record import Record, RecordError, log_lines, parse_record


class Line(NamedTuple):
    log: Path
    number: int
    text: bytes
    record: Record | None  # None for a comment


class Skip(NamedTuple):
    lines: int
    log: Path  # of the first one
    line: int


class Skips(dict[str, Skip]):
    """The lines that could not be used, by cause."""

    def add(self, cause: str, log: Path, line: int, lines: int = 1) -> None:
        first = self.get(cause, Skip(0, log, line))
        line = min(first.line, line) if first.log == log else first.line
        self[cause] = Skip(first.lines + lines, first.log, line)

    def merge(self, others: "Skips") -> None:
        for cause, (lines, log, line) in others.items():
            self.add(cause, log, line, lines)

    def commonest(self) -> tuple[str, str]:
        """The cause, and the start of a message about it."""
        cause, (lines, log, line) = max(self.items(), key=lambda item: item[1].lines)
        return cause, f"{log}:{line}: {cause} ({lines:,} in all)"


class OtherFormat(NamedTuple):
    """Of logs whose lines can be counted and merged, though they hold no steps."""

    name: str
    refusal: str  # what `parse_record` says of its lines
    parse: Callable[[bytes], Record]
    task_name: Callable[[str], str]  # from a key


@dataclass
class Scan:
    logs: Sequence[Path]
    other: OtherFormat | None = None
    skipped: Skips = field(default_factory=Skips)  # in the latest pass

    def lines(self) -> Iterator[Line]:
        """Records and comments. Raises TensetError at the end if there was no record."""
        self.skipped, has_records = Skips(), False
        for log in self.logs:
            for number, text in log_lines(log):
                try:
                    record = None if text.startswith(b"#") else self._parse(text)
                except RecordError as error:
                    self.skipped.add(str(error), log, number)
                    continue
                has_records = has_records or record is not None
                yield Line(log, number, text, record)
        if not has_records:
            writers = "auto_scheduler" + (f", {self.other.name}" if self.other else "")
            cause = f"{self.logs[0]}: has no records"
            if self.skipped:
                cause = f"{self.skipped.commonest()[1]}, and no line is a record"
            raise TensetError(f"{cause}; name logs that {writers} or tune wrote")

    def records(self) -> Iterator[tuple[Line, Record]]:
        return ((line, line.record) for line in self.lines() if line.record)

    def _parse(self, text: bytes) -> Record:
        try:
            return parse_record(text)
        except RecordError as error:
            if self.other and str(error) == self.other.refusal:
                return self.other.parse(text)
            raise

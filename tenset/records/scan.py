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
    skipped: dict[str, Skip] = field(default_factory=dict)  # by cause, in the latest pass

    def lines(self) -> Iterator[Line]:
        """Records and comments. Raises TensetError at the end if there was no record."""
        self.skipped, has_records = {}, False
        for log in self.logs:
            for number, text in log_lines(log):
                try:
                    record = None if text.startswith(b"#") else self._parse(text)
                except RecordError as error:
                    first = self.skipped.get(str(error), Skip(0, log, number))
                    self.skipped[str(error)] = first._replace(lines=first.lines + 1)
                    continue
                has_records = has_records or record is not None
                yield Line(log, number, text, record)
        if not has_records:
            writers = "auto_scheduler" + (f", {self.other.name}" if self.other else "")
            raise TensetError(f"{self._why_empty()}; name logs that {writers} or tune wrote")

    def records(self) -> Iterator[tuple[Line, Record]]:
        return ((line, line.record) for line in self.lines() if line.record)

    def _parse(self, text: bytes) -> Record:
        try:
            return parse_record(text)
        except RecordError as error:
            if self.other and str(error) == self.other.refusal:
                return self.other.parse(text)
            raise

    def _why_empty(self) -> str:
        if not self.skipped:
            return f"{self.logs[0]}: has no records"
        cause, (lines, log, line) = max(self.skipped.items(), key=lambda item: item[1].lines)
        return f"{log}:{line}: {cause} ({lines:,} in all), and no line is a record"

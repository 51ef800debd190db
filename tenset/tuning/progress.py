"""What a run tells its caller while it works."""

from typing import NamedTuple, Protocol


class TaskRow(NamedTuple):
    name: str
    calls: int
    flops: int
    latency_seconds: float  # infinite until a trial succeeds
    trials: int


class Status(NamedTuple):
    rows: list[TaskRow]
    current: int  # the task of the last batch
    trials: int
    seconds_left: float


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def detail(self, text: str) -> None:
        """For those who asked for more."""

    def status(self, status: Status) -> None: ...

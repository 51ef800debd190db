"""The one JSON file of a run. One process at a time adds to it, and it is always whole."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenset.system.files import replacing


def say(text: str) -> None:
    print(text, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


@dataclass(frozen=True)
class Report:
    path: Path

    def read(self) -> dict:
        return json.loads(self.path.read_text())

    def write(self, contents: dict) -> None:
        with replacing(self.path) as draft:
            draft.write_text(json.dumps(_rounded(contents), indent=1) + "\n")

    @contextmanager
    def editing(self) -> Iterator[dict]:
        yield (contents := self.read())
        self.write(contents)

    def skip(self, text: str) -> None:
        self._list("skipped", text, "Skipped")

    def fail(self, text: str) -> None:
        self._list("failures", text, "FAILED")

    def _list(self, key: str, text: str, word: str) -> None:
        with self.editing() as contents:
            if text not in contents[key]:
                contents[key].append(text)
                say(f"{word} {text}")


def _rounded(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_rounded(each) for each in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value

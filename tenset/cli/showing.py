"""What `print-tasks` and `print-programs` share: TenSet's --idx, and its way to print an entry."""

import argparse
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tenset.cli.flags import add_number
from tenset.errors import TensetError

T = TypeVar("T")


def add_showing_arguments(parser: argparse.ArgumentParser, noun: str) -> None:
    help = f"show only this {noun}: 0 is the first, and -1 the last"
    add_number(parser, "--idx", help, least=-(1 << 31))
    help = "a task file, or a folder of them, that is not beside the log"
    parser.add_argument("--tasks", metavar="FILE", help=help)


def chosen(entries: Iterable[T], index: int | None, source: str) -> Iterator[tuple[int, T]]:
    """All with their numbers, or the one asked for. It reads no further than it must."""
    if index is None:
        yield from enumerate(entries)
        return
    recent: deque[tuple[int, T]] = deque(maxlen=max(-index, 1))
    for entry in enumerate(entries):
        recent.append(entry)
        if entry[0] == index:
            break
    count = recent[-1][0] + 1 if recent else 0
    if not -count <= index < count:
        raise TensetError(f"{source}: has no entry {index}; give an --idx below {count}")
    yield recent[0]


def print_entry(index: int, *lines: str) -> None:
    """Names come from files, and must not drive the terminal."""
    text = "\n".join(["=" * 60, f"Index: {index}", *filter(None, lines)])
    print("".join(each if each.isprintable() or each in "\n\t" else "?" for each in text))

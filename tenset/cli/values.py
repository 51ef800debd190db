"""Parsers of flags' values."""

import argparse
import re
from collections.abc import Callable
from contextlib import suppress

from tenset.api.extents import parse_extent, parse_shape


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"\d{19,}", text):
            raise argparse.ArgumentTypeError(f"{text!r} is too large; give at most 18 digits")
        if not re.fullmatch(r"-?\d{1,18}", text) or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    """A duration such as 90, 90s, 2m or 1.5h."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h|)", text)
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90s, 2m or 1h")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def named_shape(text: str, least: int = 1) -> tuple[str, tuple[int, ...]]:
    """NAME=1,3,224,224. Without a name, which is then empty, it is for the only input."""
    name, _, sizes = text.rpartition("=")
    parts = re.split(r"\s*[,x]\s*", sizes.strip("[]() "))
    if ".." in sizes:
        raise argparse.ArgumentTypeError(f"{text!r} has a range; give one size for each axis")
    if not all(re.fullmatch(r"0*\d{1,10}", part) and int(part) >= least for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as NAME=1,3,224,224")
    return name, tuple(map(int, parts))


def _for_argparse(parse: Callable[[str], object]) -> Callable[[str], object]:
    """argparse would replace the message of a ValueError with its own."""

    def parsed(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed


extent = _for_argparse(parse_extent)
named_extents = _for_argparse(parse_shape)  # as `named_shape`, with ranges and sizes of 0


def named_number(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    value = {"true": "1", "false": "0"}.get(value.lower(), value)
    for kind in (int, float) if name else ():
        with suppress(ValueError):
            return name, kind(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not a name and a number, such as sr=16000")


def ratio(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number over 0 and at most 1")


def truth(text: str) -> bool:
    if text.lower() not in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text[0].lower() in "ty1"

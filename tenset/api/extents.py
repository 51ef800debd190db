"""Sizes and ranges as a user writes them. Each function raises ValueError."""

import re


def parse_extent(text: str) -> int | range:
    """8, or 1..32 with both ends."""
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:\.\.\s*([0-9]{1,18})\s*)?", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ValueError(f"{text!r} is not a size such as 8, or a range such as 1..32")
    low, high = int(match[1]), int(match[2] or match[1])
    return range(low, high + 1) if low < high else low


def parse_shape(text: str) -> tuple[str, tuple[int | range, ...]]:
    """NAME=1..32,128. Without a name, which is then empty, it is for the only input."""
    name, _, sizes = text.rpartition("=")
    try:
        return name, tuple(map(parse_extent, re.split("[,x]", sizes.strip("[]() "))))
    except ValueError:
        raise ValueError(
            f"{text!r} is not a shape such as NAME=1,3,224,224 or NAME=1..32,1..512"
        ) from None

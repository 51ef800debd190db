"""Values as C."""

import re
from collections.abc import Iterable


def string_of(text: str) -> str:
    """A literal in which no text can be code: all but plain characters are octal escapes."""
    escaped = re.sub(rb"[^\w ,.:\[\]{}-]", lambda found: b"\\%03o" % ord(found[0]), text.encode())
    return f'"{escaped.decode()}"'


def braces(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def array_of(element_type: str, values: Iterable[object]) -> str:
    values = list(values)
    return f"(const {element_type}[]){braces(values)}" if values else "NULL"

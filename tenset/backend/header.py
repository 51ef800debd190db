"""A library's C header, and the names under which the library offers its functions."""

import re
import shlex
from pathlib import Path

from tenset.backend.linker import DRIVER
from tenset.system.files import printable, replacing

_FIXED_PREFIX = "tenset_model"  # every library has these names too, for programs that use dlopen
_MARK = b"/* Written by tenset,"


def _template() -> str:
    return (DRIVER / "model.h").read_text()


def prefix_of(name: str) -> str:
    """Of the functions in the library of that file name, so that a program can link several."""
    word = re.sub(r"\W", "_", Path(name).stem, flags=re.ASCII)
    is_taken = word in ("tenset", _FIXED_PREFIX)  # by the driver of every library
    return word if word[0].isalpha() and not is_taken else f"model_{word}"


def aliases_of(name: str) -> dict[str, str]:
    """The driver's function for each name that only a library of that file name has."""
    prefix, stem = prefix_of(name), Path(name).stem
    endings = re.findall(rf"\b{_FIXED_PREFIX}(_\w+)\(", _template())
    aliases = {prefix + ending: _FIXED_PREFIX + ending for ending in endings}
    if stem.isascii() and stem.isidentifier():
        aliases[f"PyInit_{stem}"] = "tenset_refuse_import"
    return aliases


def header_text(name: str) -> str:
    file_name = shlex.quote(printable(name))
    return re.sub(
        rf"{_FIXED_PREFIX}(\.so)?",
        lambda found: file_name if found[1] else prefix_of(name),
        _template(),
    )


def write_header(library: Path) -> bool:
    """Beside the library, unless something else has that name."""
    path = library.with_suffix(".h")
    if path.exists() or path.is_symlink():
        try:
            if not (path.is_file() and path.read_bytes().startswith(_MARK)):
                return False
        except OSError:
            return False
    with replacing(path) as draft:
        draft.write_text(header_text(library.name), "utf-8")
    return True

"""Link for glibc 2.28, whatever the compiler's own is.

A linker binds each function to its newest version, which an older system lacks, though every later
glibc keeps the old ones. So it is shown stubs of the libraries, as they were in 2.28.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tenset.backend.linker import ask_compiler, kept_objects, run_compiler
from tenset.runtime.elf import read_elf, read_section

OLDEST_GLIBC = (2, 28)
_LIBRARIES = ("libm.so.6", "libpthread.so.0", "libdl.so.2", "libc.so.6")
_FUNCTION_TYPES = (2, 10)  # STT_FUNC and STT_GNU_IFUNC
_SYMBOL = np.dtype([("name", "<u4"), ("info", "u1"), ("", "u1"), ("section", "<u2"), ("", "V16")])
_NOT_GLIBC = "the C library is not glibc"

Version = tuple[int, ...]


def stub_libraries(compiler: Sequence[str], folder: Path) -> tuple[dict[str, bytes], str]:
    """By file name, or else the first complaint. There are none for another C library."""
    keys = {name: (*compiler, name) for name in _LIBRARIES}
    if not all(key in kept_objects for key in keys.values()):
        for name, functions in _old_functions(compiler).items():
            if (problem := _link_stub(compiler, name, functions, folder)) or not functions:
                return {}, "" if _NOT_GLIBC in problem else problem
            kept_objects[keys[name]] = (folder / name).read_bytes()
    return {name: kept_objects[key] for name, key in keys.items()}, ""


def needs_glibc(library: Path) -> bool:
    with library.open("rb") as file:
        return b"\0GLIBC_2" in read_section(file, read_elf(file).section(".dynstr"))


def _old_functions(compiler: Sequence[str]) -> dict[str, dict[str, Version]]:
    """For each library, the version that each of its functions had."""
    found: dict[str, dict[str, Version]] = {name: {} for name in _LIBRARIES}
    for library in reversed(_LIBRARIES):
        try:
            path = Path(ask_compiler(compiler, f"-print-file-name={library}"))
            functions = [*_functions_in(path)] if path.is_absolute() else []
        except (OSError, ValueError, EOFError):
            functions = []
        for name, version in functions:
            if version <= OLDEST_GLIBC and (home := _home_of(name, library)):
                found[home][name] = max(version, found[home].get(name, ()))
    return found


def _home_of(function: str, library: str) -> str:
    """Since 2.34 libc has them all, but the loader of 2.28 insists on the library that is named."""
    if function == "pthread_atfork":  # the static one forgets a library that is unloaded
        return ""
    if function.startswith("pthread_"):
        return "libpthread.so.0"
    if re.match("dl[a-z]", function):
        return "libdl.so.2"
    return library if library in ("libc.so.6", "libm.so.6") else ""


def _functions_in(path: Path) -> Iterator[tuple[str, Version]]:
    with path.open("rb") as file:
        elf = read_elf(file)
        symbols, texts, numbers, definitions = (
            read_section(file, elf.section(name))
            for name in (".dynsym", ".dynstr", ".gnu.version", ".gnu.version_d")
        )

    def text(at: int) -> str:
        return texts[at : texts.index(0, at)].decode()

    versions, at, step = {}, 0, 1
    while step:  # a chain of Elf64_Verdef, each with the offset of its name's offset
        number, first, step = struct.unpack_from("<4xH6xII", definitions, at)
        name = text(*struct.unpack_from("<I", definitions, at + first))
        if re.fullmatch(r"GLIBC_[\d.]+", name):
            versions[number] = tuple(map(int, name.removeprefix("GLIBC_").split(".")))
        at += step
    table = np.frombuffer(symbols, _SYMBOL)[["name", "info", "section"]].tolist()
    visible = (np.frombuffer(numbers, "<u2") & 0x7FFF).tolist()  # the top bit marks an old one
    for (name_at, info, section), number in zip(table, visible, strict=True):
        if section and info % 16 in _FUNCTION_TYPES and number in versions:
            yield text(name_at), versions[number]


def _link_stub(
    compiler: Sequence[str], library: str, functions: dict[str, Version], folder: Path
) -> str:
    by_version = defaultdict(list)
    for name, version in functions.items():
        by_version[".".join(map(str, version))].append(name)
    (folder / "stub.map").write_text(
        "".join(f"GLIBC_{x} {{ {'; '.join(names)}; }};\n" for x, names in by_version.items())
    )
    (folder / "stub.S").write_text(
        f"#include <features.h>\n#ifndef __GLIBC__\n#error {_NOT_GLIBC}\n#endif\n.text\n"
        + "".join(f".globl {name}\n.type {name}, %function\n{name}: nop\n" for name in functions)
    )
    options = f"-Wl,-soname,{library},--version-script=stub.map,-z,noexecstack"
    command = [*compiler, "-shared", "-nostdlib", "stub.S", "-o", library, options]
    return run_compiler(command, folder) if functions else ""

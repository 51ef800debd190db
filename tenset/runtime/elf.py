"""The headers of a 64-bit little-endian ELF file, as NumPy records."""

import os
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

_MAGIC = b"\x7fELF\x02\x01"
_ARCHITECTURES = {62: "x86_64", 183: "aarch64"}
_NO_BITS = 8  # the type of a section that takes no room in the file


def _layout(fields: str) -> np.dtype:
    return np.dtype([(name, f"<{code}") for name, code in map(str.split, fields.split(","))])


_HEADER = _layout(
    "magic V16, type u2, machine u2, version u4, entry u8, segments_at u8, sections_at u8,"
    "flags u4, size u2, segment_size u2, segments u2, section_size u2, sections u2, names u2"
)
_SEGMENT = _layout(
    "type u4, flags u4, offset u8, address u8, physical u8, size u8, memory_size u8, align u8"
)
_SECTION = _layout(
    "name u4, type u4, flags u8, address u8, offset u8, size u8, link u4, info u4, align u8,"
    "entry_size u8"
)


@dataclass(frozen=True)
class Elf:
    header: np.void
    segments: np.ndarray
    sections: np.ndarray
    section_names: list[bytes]

    @property
    def architecture(self) -> str:
        return _ARCHITECTURES.get(int(self.header["machine"]), "another architecture")

    def section(self, name: str) -> np.void:
        """A view, which may be changed. Raises ValueError if there is none."""
        return self.sections[self.section_names.index(name.encode())]


def read_elf(file: BinaryIO) -> Elf:
    """Raises ValueError for another kind of file, and EOFError for one that was cut short."""
    file.seek(0)
    if file.read(len(_MAGIC)) != _MAGIC:
        raise ValueError("not a 64-bit little-endian ELF file")
    (header,) = _read_table(file, _HEADER, 0, 1)
    segments = _read_table(file, _SEGMENT, header["segments_at"], header["segments"])
    sections = _read_table(file, _SECTION, header["sections_at"], header["sections"])
    for part in [*segments, *sections[sections["type"] != _NO_BITS]]:
        _check_inside(file, int(part["offset"]), int(part["size"]))
    if header["names"] >= len(sections):
        raise ValueError("no names of sections")
    names = read_section(file, sections[header["names"]])
    return Elf(header, segments, sections, [names[at:].split(b"\0")[0] for at in sections["name"]])


def read_section(file: BinaryIO, section: np.void) -> bytes:
    return _read(file, int(section["offset"]), int(section["size"]))


def write_tables(file: BinaryIO, elf: Elf) -> None:
    for table, offset in ((elf.segments, "segments_at"), (elf.sections, "sections_at")):
        file.seek(int(elf.header[offset]))
        file.write(table.tobytes())


def _check_inside(file: BinaryIO, offset: int, size: int) -> None:
    if offset + size > file.seek(0, os.SEEK_END):
        raise EOFError


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    _check_inside(file, offset, size)
    file.seek(offset)
    return file.read(size)


def _read_table(file: BinaryIO, layout: np.dtype, offset: int, count: int) -> np.ndarray:
    return np.frombuffer(_read(file, int(offset), int(count) * layout.itemsize), layout).copy()

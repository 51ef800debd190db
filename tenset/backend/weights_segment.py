"""Put the weights into a library that was linked without them. benchmarks/kit.py copies this file
and checksum.py, so they import only NumPy and the runtime."""

import os
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from tenset.backend.checksum import Checksum
from tenset.runtime.elf import read_elf, write_tables

CHECKSUM_BYTES = 16
_HUGE_PAGE_BYTES = 2 << 20
_LEAST_HUGE_BYTES = 16 << 20  # of weights; fewer gain nothing for the padding


class Span(NamedTuple):
    """Of the weights, which its checksum follows."""

    offset: int
    size_bytes: int


def append_weights(
    file: BinaryIO,
    section_name: str,
    weights: Iterable[tuple[int, np.ndarray]],
    spans: Sequence[Span],
) -> None:
    """Points the weights' segment, the highest, at the end of the file, and writes them there,
    each at its offset. `spans` are by rising offset.

    Through `.incbin`, the assembler and the linker would each hold and copy gigabytes.
    """
    elf = read_elf(file)
    section = elf.section(section_name)
    segment = elf.segments[elf.segments["address"].argmax()]
    end = file.seek(0, os.SEEK_END)
    # A file's huge page can be mapped only where its offset is aligned as its address is.
    is_large = sum(spans[-1]) >= _LEAST_HUGE_BYTES
    start = end + -end % (_HUGE_PAGE_BYTES if is_large else int(segment["align"]))
    checksums = {span: Checksum(span.size_bytes) for span in spans}
    for offset, array in weights:
        file.seek(start + offset)
        file.write((content := array.ravel().view(np.uint8)).data)
        span = max(each for each in spans if each.offset <= offset)
        checksums[span].add(offset - span.offset, content)
    for span, checksum in checksums.items():
        file.seek(start + sum(span))
        file.write(checksum.to_bytes())
    section["offset"] = segment["offset"] = start
    section["size"] = segment["size"] = segment["memory_size"] = file.tell() - start
    write_tables(file, elf)

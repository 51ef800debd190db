"""Put the weights into a library that was linked without them. benchmarks/kit.py copies this file
and checksum.py, so they import only NumPy and the runtime."""

import os
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from tenset.backend.checksum import Checksum
from tenset.runtime.elf import read_elf, write_tables


def append_weights(
    file: BinaryIO, section_name: str, weights: Iterable[tuple[int, np.ndarray]], size_bytes: int
) -> None:
    """Points the weights' segment, the highest, at the end of the file, and writes them there,
    each at its offset, and after `size_bytes` their checksum.

    Through `.incbin`, the assembler and the linker would each hold and copy gigabytes.
    """
    elf = read_elf(file)
    section = elf.section(section_name)
    segment = elf.segments[elf.segments["address"].argmax()]
    end = file.seek(0, os.SEEK_END)
    start = end + -end % int(segment["align"])
    checksum = Checksum(size_bytes)
    for offset, array in weights:
        file.seek(start + offset)
        file.write((content := array.ravel().view(np.uint8)).data)
        checksum.add(offset, content)
    file.seek(start + size_bytes)
    file.write(checksum.to_bytes())
    section["offset"] = segment["offset"] = start
    section["size"] = segment["size"] = segment["memory_size"] = file.tell() - start
    write_tables(file, elf)

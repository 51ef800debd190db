"""Check one of TenSet's zip archives, and unpack it whole or not at all."""

import lzma
import math
import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from tenset.errors import TensetError
from tenset.records.folders import MEASURE_RECORDS
from tenset.system.files import temporary, writing

Progress = Callable[[int, int | None], None]  # bytes done, and in all

MAX_UNPACKED_BYTES = 10**12
MAX_ENTRIES = 1_000_000
_BLOCK_BYTES = 4096  # the least that an entry takes on disk
_CHUNK_BYTES = 1 << 20
# RuntimeError is an encrypted entry or an unknown method, and ValueError a name that is not UTF-8.
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


def check_free_space(subject: Path, needed_bytes: int, purpose: str) -> None:
    free_bytes = shutil.disk_usage(Path()).free
    if needed_bytes > free_bytes:
        raise TensetError(
            f"{subject}: {purpose} needs {math.ceil(needed_bytes / 1e6):,} MB, and this disk has "
            f"{free_bytes // 10**6:,} MB free; make room, or run the command on a larger disk"
        )


def _not_tensets(archive: Path, cause: str) -> TensetError:
    return TensetError(f"{archive}: {cause}; use TenSet's own archive")


def unpack(archive: Path, name: str, progress: Progress) -> None:
    """Make the folder `name` here, from the archive's folder of that name.

    The caller keeps other runs out, so a draft that is already there was left by a killed one.
    """
    draft = Path(f".{name}.unpacking")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(name), temporary(draft), zipfile.ZipFile(archive) as zipped:
            entries = _checked_entries(archive, zipped.infolist(), name)
            _extract(zipped, entries, draft, progress)
            (draft / name).rename(name)
    except _DAMAGE as error:
        raise TensetError(
            f"{archive}: is not a whole, readable zip archive ({str(error)[:200]}); "
            "delete it and download it again"
        ) from error
    except (FileExistsError, NotADirectoryError) as error:
        raise _not_tensets(archive, "has two entries of one name") from error
    except OSError as error:
        raise TensetError(
            f"{archive}: cannot be unpacked ({error.strerror or error}); "
            "check the file and this disk, and run the command again"
        ) from error


def _checked_entries(
    archive: Path, entries: list[zipfile.ZipInfo], name: str
) -> list[zipfile.ZipInfo]:
    """Those under `name`. Their stated sizes bind, as zipfile reads no entry past its own."""
    if len(entries) > MAX_ENTRIES:
        cause = f"has {len(entries):,} entries, over the limit of {MAX_ENTRIES:,}"
        raise _not_tensets(archive, cause)
    for entry in entries:
        path = PurePosixPath(entry.filename)
        if path.is_absolute() or ".." in path.parts or stat.S_ISLNK(entry.external_attr >> 16):
            cause = f"{entry.filename[:200]!r} is a link or leads out of the folder"
            raise _not_tensets(archive, cause)
    entries = [entry for entry in entries if entry.filename.startswith(f"{name}/")]
    records = f"{name}/{MEASURE_RECORDS.name}/"
    if not any(entry.filename.startswith(records) for entry in entries):
        raise TensetError(
            f"{archive}: has no folder {records}; "
            "check that it is TenSet's archive, and whether it is the cpu or the gpu one"
        )
    total_bytes = sum(entry.file_size for entry in entries)
    if total_bytes > MAX_UNPACKED_BYTES:
        size, limit = (f"{each / 1e9:,.0f} GB" for each in (total_bytes, MAX_UNPACKED_BYTES))
        raise _not_tensets(archive, f"unpacks to {size}, over the limit of {limit}")
    check_free_space(archive, total_bytes + _BLOCK_BYTES * len(entries), "unpacking")
    return entries


def _extract(
    zipped: zipfile.ZipFile, entries: list[zipfile.ZipInfo], folder: Path, progress: Progress
) -> None:
    """Reading an entry to its end checks its CRC."""
    done_bytes, total_bytes = 0, sum(entry.file_size for entry in entries)
    for entry in entries:
        path = folder / entry.filename
        if entry.is_dir():
            path.mkdir(parents=True, exist_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipped.open(entry) as source, path.open("xb") as file:
            while chunk := source.read(_CHUNK_BYTES):
                done_bytes += file.write(chunk)
                progress(done_bytes, total_bytes)
            file.flush()
            os.fsync(file)  # or a power cut could leave short files under the final name

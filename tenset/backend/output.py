"""What `--output` names: a library with its header, or a wheel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tenset.backend import wheel
from tenset.backend.header import write_header
from tenset.errors import TensetError
from tenset.system.files import check_writable, replacing, temporary_folder


@dataclass
class Output:
    draft: Path  # to export the library to
    library_name: str
    # These two are known once the draft has been accepted.
    path: Path | None = None
    header: Path | None = None


def check_output(path: Path) -> str:
    """Returns the library's file name."""
    check_writable(path)
    if path.suffix == wheel.SUFFIX:
        return wheel.package_of(path).library_name
    if path.suffix != ".so":
        raise TensetError(
            f"{path}: TVM knows a library by its name; end it in .so, or in .whl for a wheel"
        )
    return path.name


@contextmanager
def writing_output(path: Path) -> Iterator[Output]:
    """Nothing appears unless the block ends without an error."""
    name = check_output(path)
    if path.suffix == wheel.SUFFIX:
        with temporary_folder(path) as folder:
            yield (output := Output(folder / name, name))
            output.path = wheel.write_wheel(output.draft, path)
        return
    with replacing(path) as draft:
        yield (output := Output(draft, name))
    output.path = path
    output.header = path.with_suffix(".h") if write_header(path) else None

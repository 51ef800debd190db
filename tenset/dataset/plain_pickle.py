"""Pickles of plain values only. They name no class or function, so loading one runs no code."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tenset.errors import TensetError


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        origin = "comes from the original TenSet" if module.startswith("tvm.") else "is not ours"
        raise _ForeignError(f"{origin} (it names {module}.{name}, which is never loaded)")


class _ForeignError(Exception):
    pass


def dump(value: object, file: IO[bytes]) -> None:
    pickle.dump(value, file, protocol=4)


def load(file: IO[bytes]) -> Any:
    return _PlainUnpickler(file).load()


@contextmanager
def reading(
    path: Path, kind: str, version: int, command: str
) -> Iterator[tuple[dict[str, Any], IO[bytes]]]:
    """The checked header, and the file after it. An error in the block means a damaged file."""
    fix = f"make it with 'tenset {command}'"
    if not path.exists():
        raise TensetError(f"{path}: no such file; {fix}")
    with path.open("rb") as file:
        try:
            header = load(file)
            if header["format"] != f"tenset {kind}":
                raise TensetError(f"{path}: is not a {kind}; {fix}")
            if header["version"] != version:
                raise TensetError(
                    f"{path}: is a {kind} of version {header['version']!r}, and this "
                    f"tenset reads {version}; upgrade tenset, or {fix}"
                )
            yield header, file
        except TensetError:
            raise
        except _ForeignError as error:
            raise TensetError(f"{path}: {error}; {fix}") from error
        except Exception as error:  # a damaged pickle can raise anything
            raise TensetError(f"{path}: is damaged, or is not a {kind}; {fix}") from error

"""Pickles of plain values only. They name no class or function, so loading one runs no code."""

import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tenset.errors import TensetError

_PROTOCOL = 4
# The packages that the original's datasets and models name first.
_ORIGINAL = ("tvm", "xgboost", "lightgbm", "torch")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_original = module.partition(".")[0] in _ORIGINAL
        origin = "comes from the original TenSet" if is_original else "is not ours"
        raise _ForeignError(f"{origin} (it names {module}.{name}, which is never loaded)")


class _ForeignError(Exception):
    pass


def dump(value: object, file: IO[bytes]) -> None:
    pickle.dump(value, file, _PROTOCOL)


def canonical(value: object) -> bytes:
    """Equal values give equal bytes, whichever of their strings are one object."""
    pickler = pickle.Pickler(buffer := io.BytesIO(), _PROTOCOL)
    pickler.fast = True  # no memo
    pickler.dump(value)
    return buffer.getvalue()


def loads(content: bytes) -> Any:
    return _PlainUnpickler(io.BytesIO(content)).load()


@contextmanager
def reading(
    path: Path, kind: str, versions: Sequence[int], command: str
) -> Iterator[tuple[dict[str, Any], IO[bytes]]]:
    """The checked header, and the file after it. An error in the block means a damaged file."""
    fix = f"make it with 'tenset {command}'"
    if not path.exists():
        raise TensetError(f"{path}: no such file; {fix}")
    with path.open("rb") as file:
        try:
            header = _PlainUnpickler(file).load()
            if header["format"] != f"tenset {kind}":
                raise TensetError(f"{path}: is not a {kind}; {fix}")
            if header["version"] not in versions:
                raise TensetError(
                    f"{path}: is a {kind} of version {header['version']!r}, and this "
                    f"tenset reads {' and '.join(map(str, versions))}; upgrade tenset, or {fix}"
                )
            yield header, file
        except TensetError:
            raise
        except _ForeignError as error:
            raise TensetError(f"{path}: {error}; {fix}") from error
        except Exception as error:  # a damaged pickle can raise anything
            raise TensetError(f"{path}: is damaged, or is not a {kind}; {fix}") from error

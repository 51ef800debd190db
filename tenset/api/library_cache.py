"""The libraries that `InferenceSession` has compiled, in the user's cache folder.

A library is named after a digest of the model's files, this CPU and this tenset. To read a large
model would slow every start, so a note for each path has the digest, and the files' states.
"""

import fcntl
import hashlib
import json
import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from tenset.errors import TensetError
from tenset.runtime.library import manifest_of
from tenset.system.files import cache_folder, replacing, state_of

_CPU_LINES = (b"model", b"cpu family", b"flags", b"Features", b"CPU part", b"CPU implementer")


def cached_library(model: Path | bytes) -> Path:
    """Of an ONNX file, or of its content."""
    maker = _maker_digest()
    with _cache_errors():
        (folder := cache_folder() / "libraries").mkdir(parents=True, exist_ok=True)
    if isinstance(model, bytes):
        digest = _digest(hashlib.sha256(model).digest())
    else:
        digest = _digest_of_files(model, folder)
    library = folder / f"{digest}-{maker}.so"
    if _is_whole(library):
        return library
    with _cache_errors(), library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a server's workers all start at once
        if not _is_whole(library):
            for draft in folder.glob(f".*.{library.name}"):  # of a process that was killed
                draft.unlink()
            _compile_apart(model, library)
            if isinstance(model, Path) and _digest_of_files(model, folder) != digest:
                library.unlink()
                raise TensetError(f"{model}: changed while it was compiled; make the session again")
    return library


def compile_to(model: Path | bytes, library: Path) -> None:
    import onnx
    from google.protobuf.message import DecodeError

    from tenset.api.compile import compile

    try:
        network = onnx.load_from_string(model) if isinstance(model, bytes) else model
    except DecodeError:
        raise TensetError(
            "the bytes are no ONNX model; pass a file's content, or its path"
        ) from None
    compile(network, output=library, n_trials=0)


def _compile_apart(model: Path | bytes, library: Path) -> None:
    """In another process, so that the one that serves never holds the compiler."""
    from tenset.system.worker import CallFailed, Worker

    try:
        with closing(Worker(__name__)) as worker:
            worker.call(math.inf, "compile_to", model, library)
    except CallFailed as failure:
        name = model if isinstance(model, Path) else "model"
        cause = str(failure.error or f"{name}: cannot be compiled ({failure}); try 'tenset tune'")
        advice = ". That is a flag of 'tenset tune', whose --output a session can open"
        raise TensetError(cause + advice * (" --" in cause)) from None


@contextmanager
def _cache_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # a user may have no home
        place = getattr(error, "filename", None) or "the cache folder"
        raise TensetError(
            f"{place}: cannot be written ({getattr(error, 'strerror', error)}); "
            "set XDG_CACHE_HOME to a writable folder"
        ) from error


def _is_whole(library: Path) -> bool:
    with suppress(TensetError):
        return bool(manifest_of(library))
    return False


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def _maker_digest() -> str:
    """Of this kind of CPU, and of the names and sizes of tenset's files."""
    with Path("/proc/cpuinfo").open("rb") as file:
        cpu = [line for line in takewhile(bytes.strip, file) if line.startswith(_CPU_LINES)]
    files = []
    for folder, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = set(folders) - {"__pycache__"}
        files += [f"{name} {os.stat(f'{folder}/{name}').st_size}" for name in names]  # noqa: PTH116
    return _digest(*cpu, *map(os.fsencode, sorted(files)))[:12]


def _digest_of_files(model: Path, folder: Path) -> str:
    note = folder / f"{_digest(bytes(model.absolute()))}.json"
    with suppress(OSError, ValueError, TypeError):
        digest, states = json.loads(note.read_bytes())
        if all(state_of(Path(name)) == tuple(state) for name, state in states):
            return str(digest)
    from tenset.frontend.stored_tensors import data_files

    try:
        files = [model.absolute(), *data_files(model.absolute())]
        states, digests = [(str(each), state_of(each)) for each in files], []
        for each in files:
            with each.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise TensetError(f"{model}: cannot be read ({error.strerror}); check the path") from error
    with suppress(OSError, TensetError), replacing(note) as draft:  # the cache may be read-only
        draft.write_text(json.dumps([_digest(*digests), states]))
    return _digest(*digests)

"""ONNX Runtime's interface, for an ONNX file as well as for a library."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tenset.errors import TensetError
from tenset.runtime import session
from tenset.runtime.errors import DamagedError
from tenset.runtime.paths import path_named


class InferenceSession(session.InferenceSession):
    """Runs a library, or an ONNX file or its bytes, which it compiles once and keeps."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        session.threads_in(sess_options)  # before minutes of compiling
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else path_named(path_or_bytes)
        self._cached = None
        if isinstance(source, bytes) or not _is_library(source):
            from tenset.api.library_cache import cached_library

            source = self._cached = cached_library(source)
        super().__init__(source, sess_options, providers, provider_options, **kwargs)

    def _explained(self, error: DamagedError) -> TensetError:
        if not self._cached:
            return error
        return DamagedError(f"{self._cached}: is damaged; delete it, and make the session again")


def _is_library(path: Path) -> bool:
    if path.suffix == ".whl":
        raise TensetError(f"{path}: is a wheel; install it with pip, and use its InferenceSession")
    if path.suffix == ".ort":
        raise TensetError(f"{path}: is in ONNX Runtime's own format; name the ONNX file instead")
    with suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"\x7fELF":
            return True
    return path.suffix == ".so"

"""ONNX Runtime in a process of its own, for inputs that may crash it, such as empty ones."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tenset.errors import TensetError
from tenset.measure.reference import Reference
from tenset.system.worker import CallFailed, Worker

if TYPE_CHECKING:
    import onnx

    from tenset.frontend.source import ModelSource

_SECONDS = 120
_reference: Reference


class Isolated:
    """It starts at its first use, and again after a crash."""

    def __init__(self, source: "ModelSource") -> None:
        self._source, self._worker, self._is_open = source, Worker(__name__), False

    def takes(self, feed: Mapping[str, np.ndarray]) -> bool:
        with suppress(CallFailed, TensetError):
            was_open, self._is_open = self._is_open, False
            if not was_open:
                self._source.open(self._open)
            answer, self._is_open = self._worker.call(_SECONDS, "runs", dict(feed)), True
            return bool(answer)
        return False

    def _open(self, model: "Path | onnx.ModelProto") -> None:
        try:
            self._worker.call(_SECONDS, "open_model", model)
        except CallFailed as failure:
            raise TensetError(str(failure)) from None

    def close(self) -> None:
        self._worker.close()


def open_model(model: "Path | onnx.ModelProto") -> None:
    global _reference
    _reference = Reference(model, 1, "")


def runs(feed: Mapping[str, np.ndarray]) -> bool:
    with suppress(TensetError):
        _reference(feed)
        return True
    return False

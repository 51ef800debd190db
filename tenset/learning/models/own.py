"""A researcher's own class behind the interface. docs/models.md says what it must offer."""

import pkgutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tenset.errors import TensetError
from tenset.learning.dataset.programs import Examples, Programs
from tenset.learning.models.arrays import arrays_from_bytes, arrays_to_bytes
from tenset.learning.models.cost_model import CostModel, Settings

_METHODS = ("fit", "predict", "state", "restore")


def name_of(kind: str | type) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}:{kind.__qualname__}"


def _find_class(name: str) -> type:
    """As `python -m` would, it also looks in the current folder."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        fix = "correct the module"
        if isinstance(error, ModuleNotFoundError | ValueError):
            fix = "write module:Class, and install what is missing or put it in this folder"
        elif isinstance(error, AttributeError):
            fix = "check the class's name"
        raise TensetError(f"{name}: cannot be imported ({_cause(error)}); {fix}") from error


def _cause(error: Exception) -> str:
    """With the last line of the user's own code that ran."""
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]), "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {error}"


def _widened(programs: Programs) -> Programs:
    """A copy in float32, so that the class may change it."""
    return programs.with_features(programs.features.astype(np.float32))


class OwnModel(CostModel):
    def __init__(self, kind: str | type, seed: int) -> None:
        super().__init__(seed, Settings())
        self.name = name = name_of(kind)
        kind = _find_class(kind) if isinstance(kind, str) else kind
        if missing := [each for each in _METHODS if not callable(getattr(kind, each, None))]:
            raise TensetError(
                f"{name}: has no method {missing[0]}; a cost model needs {', '.join(_METHODS)}"
            )
        with self._calling("__init__(seed)"):
            self._own = kind(seed)

    @contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        try:
            yield
        except TensetError:
            raise
        except Exception as error:
            raise TensetError(
                f"{self.name}: {method} failed ({_cause(error)}); correct the class"
            ) from error

    def _predict(self, programs: Programs) -> np.ndarray:
        with self._calling("predict"):
            scores = np.array(self._own.predict(_widened(programs)), np.float32)
        if scores.shape != (len(programs),):
            fault = f"the shape {scores.shape} for {len(programs)} programs"
        elif not np.isfinite(scores).all():
            fault = "a value that is not finite"
        else:
            return scores
        raise TensetError(f"{self.name}: predict gave {fault}; return one finite score for each")

    def _fit(self, examples: Examples) -> None:
        self._learn("fit", examples)

    def _update(self, examples: Examples, new: int, in_full: bool) -> None:
        can_update = self.feature_list and hasattr(self._own, "update")
        self._learn("update" if can_update else "fit", examples)

    def _learn(self, method: str, examples: Examples) -> None:
        programs, labels, groups = examples
        with self._calling(method):
            getattr(self._own, method)(_widened(programs), labels.copy(), groups.copy())

    def parts(self) -> list[bytes]:
        with self._calling("state, which must give arrays of numbers or text by name,"):
            return [arrays_to_bytes(self._own.state())]

    def _restore(self, parts: Sequence[bytes]) -> None:
        state = arrays_from_bytes(parts[0])
        with self._calling("restore"):
            self._own.restore(state)

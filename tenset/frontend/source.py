"""Where a model comes from. It is read again when needed, as it may be too large to keep."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import onnx
from onnx.external_data_helper import uses_external_data

from tenset.errors import TensetError
from tenset.frontend import stored_tensors
from tenset.frontend.onnx_file import read_model
from tenset.frontend.stored_tensors import mapped_files, state_of
from tenset.system.files import temporary_folder

T = TypeVar("T")


@dataclass
class ModelSource:
    name: str  # as the user gave it
    read: Callable[[], onnx.ModelProto]
    path: Path | None = None
    _mapped: dict[Path, tuple[int, ...]] = field(default_factory=dict)

    @staticmethod
    def of_file(path: Path, name: str = "") -> "ModelSource":
        return ModelSource(name or str(path), partial(read_model, path), path)

    @property
    def is_large(self) -> bool:
        """Its weights stay on disk. This is known once it has been loaded."""
        return bool(self._mapped)

    def load(self) -> onnx.ModelProto:
        self.check_unchanged()
        model = self.read()
        self._mapped = {file: state_of(file) for file in mapped_files(model)}
        return model

    def check_unchanged(self) -> None:
        for file, state in self._mapped.items():
            if not file.exists() or state_of(file) != state:
                raise TensetError(
                    f"{self.name}: has changed since it was read; "
                    "run the command again, with --continue-tuning to keep its trials"
                )

    def open(self, opener: Callable[[Path | onnx.ModelProto], T]) -> T:
        """By its path, which saves a copy, unless the opener cannot follow its links or name."""
        if self.path:
            try:
                return opener(self.path)
            except TensetError:
                model = self.load()
                if self.is_large:
                    raise
                return opener(model)
        return opener(self.load())


@contextmanager
def built_source(name: str, build: Callable[[], onnx.ModelProto]) -> Iterator[ModelSource]:
    """A large model goes to a temporary file, so that its weights too stay on disk."""
    model = build()
    if (
        sum(len(tensor.raw_data) for tensor in model.graph.initializer)
        <= stored_tensors.LARGE_BYTES
    ):
        yield ModelSource(name, lambda: model)
        return
    with temporary_folder(name) as folder:
        path = folder / "model.onnx"
        onnx.save(model, path, save_as_external_data=True, location="weights")
        model = onnx.ModelProto()
        yield ModelSource.of_file(path, name)


@contextmanager
def given_source(name: str, model: onnx.ModelProto) -> Iterator[ModelSource]:
    """A caller's model, which stays as it is."""
    if not (model.graph.output and model.opset_import):
        raise TensetError(f"{name}: has no outputs or no opset; pass a whole ONNX model")
    if any(map(uses_external_data, model.graph.initializer)):
        raise TensetError(
            f"{name}: its weights are in other files; pass its path, or load them too"
        )
    with built_source(name, partial(copy.deepcopy, model)) as source:
        yield source

"""The weights of an open network: one copy for each content and layout, whoever reads it."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.storage import aligned, layout_in
from tenset.program.graph import Stage
from tenset.program.size import is_open
from tenset.system.memory import forget_file_pages

_SAMPLES = 256  # that tell most contents apart before they are compared in full


class _Copy(NamedTuple):
    nbytes: int
    values: np.ndarray
    prepare: Callable[[np.ndarray], np.ndarray]


class SharedWeights:
    """Each is packed as it is asked for, so that no second copy of them all is ever held."""

    def __init__(self, constants: Mapping[str, np.ndarray]) -> None:
        self._constants = constants
        self._contents: dict[tuple[str, int], np.ndarray] = {}  # equal ones are one object
        self._alike: dict[Hashable, list[np.ndarray]] = {}
        self._layouts: dict[tuple[int, int], Hashable] = {}  # by a kernel's id, and a position
        self._numbers: dict[Hashable, int] = {}
        self._copies: list[_Copy] = []

    def plain(self, name: str) -> int:
        """The number of a copy."""
        values = self.content(name, self._constants[name].size)
        return self._number(None, _Copy(values.nbytes, values, np.asarray))

    def for_kernel(self, name: str, kernel: CompiledKernel, position: int, original: Stage) -> int:
        wanted, available = kernel.graph.inputs[position], self._constants[name].size
        if is_open(*original.shape) or original.size > available:  # nothing of that is packed
            if wanted.dtype == original.dtype:
                return self.plain(name)
            copy = _Copy(
                available * wanted.dtype.itemsize,
                self.content(name, available),
                original.dtype.from_storage,
            )
            return self._number(layout_in(wanted, None), copy)
        if (place := (id(kernel), position)) not in self._layouts:
            layout = kernel.layout(position)
            if wanted.recipe:
                layout = layout, original.shape
            self._layouts[place] = None if layout == layout_in(original, None) else layout
        prepare = partial(kernel.prepare, position, original=original)
        copy = _Copy(kernel.prepared_bytes(position), self.content(name, original.size), prepare)
        return self._number(self._layouts[place], copy)

    @property
    def offsets(self) -> list[int]:
        """Of each copy, and then of the end. Even an empty one has bytes that a kernel may read."""
        return [0, *accumulate(aligned(max(copy.nbytes, 1)) for copy in self._copies)]

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        for offset, copy in zip(self.offsets, self._copies, strict=False):
            if copy.nbytes:
                yield offset, copy.prepare(copy.values)
                forget_file_pages(copy.values)

    def _number(self, layout: Hashable, copy: _Copy) -> int:
        number = self._numbers.setdefault((id(copy.values), layout), len(self._copies))
        if number == len(self._copies):
            self._copies.append(copy)
        elif copy.nbytes > self._copies[number].nbytes:
            self._copies[number] = copy
        return number

    def content(self, name: str, count: int) -> np.ndarray:
        """The first `count` elements. Equal ones are one object."""
        if (name, count) not in self._contents:
            values = self._constants[name].reshape(-1)[:count]
            sample = values[:: count // _SAMPLES + 1].tobytes()
            alike = self._alike.setdefault((values.dtype, count, sample), [])
            bits = values.view(np.uint8).data
            same = next((each for each in alike if each.view(np.uint8).data == bits), None)
            forget_file_pages(values, *alike)
            if same is None:
                alike.append(same := values)
            self._contents[name, count] = same
        return self._contents[name, count]

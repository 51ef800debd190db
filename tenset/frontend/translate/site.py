"""What a translator sees of one ONNX node. It raises ValueError for a node that is invalid, and
NotImplementedError for one that is only beyond us. Any size may be open: see frontend/facts.py."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from tenset.frontend.builder import Builder
from tenset.frontend.facts import decide, require_equal
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.axes import flags_of
from tenset.frontend.translate.elements import integers_of
from tenset.program.dtype import FLOAT64
from tenset.program.size import is_open

Value = Tensor | tuple[Tensor, ...]  # a tuple is an ONNX sequence
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Site:
    builder: Builder
    node: onnx.NodeProto
    opset: int
    inputs: list[Value | None]
    readers: list[onnx.NodeProto]  # of the first output; an empty node if the graph returns it

    def __getitem__(self, number: int) -> Tensor:
        if (tensor := self.optional(number)) is None:
            raise ValueError(f"input {number + 1} is missing")
        return tensor

    def optional(self, number: int) -> Tensor | None:
        value = self.inputs[number] if number < len(self.inputs) else None
        if isinstance(value, tuple):
            raise ValueError(f"input {number + 1} is a sequence")
        return value

    @property
    def tensors(self) -> list[Tensor]:
        return [self[number] for number in range(len(self.inputs))]

    @cached_property
    def _attributes(self) -> dict[str, onnx.AttributeProto]:
        return {attribute.name: attribute for attribute in self.node.attribute}

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if name in self._attributes:
            value = onnx.helper.get_attribute_value(self._attributes[name])
            return value.decode() if isinstance(value, bytes) else value
        if default is _REQUIRED:
            raise ValueError(f"attribute {name} is missing")
        if isinstance(default, float) and self[0].stored == FLOAT64:  # attributes are float32
            return float(np.float32(default))
        return default

    def value(self, number: int, name: str) -> np.ndarray:
        """An input that must be known at import."""
        if not self[number].is_constant:
            raise NotImplementedError(f"its input `{name}` depends on the data")
        return self[number].value

    def numbers(
        self, number: int, name: str, default: Any = _REQUIRED, count: int | None = None
    ) -> Any:
        """A list that is an attribute in old opsets, and an input in new ones. Integers that
        depend on the data come as open sizes. An input of open length must have `count`."""
        if (x := self.optional(number)) is None:
            return self.attribute(name, default)
        if count is not None and is_open(x.size):
            require_equal(x.size, count, f"its input `{name}` must have {count} elements")
        if x.dtype.is_float:
            return self.value(number, name).reshape(-1).tolist()
        return integers_of(self.builder, x)

    def axis(self, default: Any = _REQUIRED, rank: int | None = None) -> int:
        return from_front(self.attribute("axis", default), self[0].rank if rank is None else rank)


Translator = Callable[[Site], Tensor | Sequence[Value]]


def from_front(axis: int, rank: int) -> int:
    """An axis that is open has its node translated once for each."""
    flags = flags_of(axis, rank)
    return next((each for each in range(rank - 1) if decide(flags[each])), rank - 1)

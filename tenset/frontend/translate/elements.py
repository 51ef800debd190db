"""The elements of a short vector, such as a shape, one by one.

Exporters join a shape from constants, sizes and data. Read as a whole, all of it would be data: the
channels would be open, and one number would be a new size in each shape that has it.
"""

from tenset.frontend.builder import Builder
from tenset.frontend.facts import current
from tenset.frontend.size_values import MOST_ELEMENTS
from tenset.frontend.tensor import Tensor, Window
from tenset.program.dtype import FLOAT32
from tenset.program.expression import Constant, Expression, Load, Operation, cast, rewrite
from tenset.program.index import Index, flatten, unflatten
from tenset.program.size import is_open


def integers_of(builder: Builder, x: Tensor) -> list[int]:
    """Those that depend on the data come as open sizes."""
    if x.is_constant or is_open(x.size) or x.size > MOST_ELEMENTS:
        return builder.read(x)

    def integer(at: int, element: Expression) -> int:
        match _origin(builder, element):
            case Index(size):
                return current(size)
            case Constant(number):
                return int(number)
            case Load() as load if (window := Window.of(load)).size <= MOST_ELEMENTS:
                whole = Tensor.of(window.buffer, window.shape, load.dtype)
                return builder.read(whole)[_offset(load)]
        return builder.read(x)[at]

    return [integer(*each) for each in enumerate(_elements(x))]


def reals_of(builder: Builder, x: Tensor) -> list[float | Expression]:
    """Those that only a run can tell come as float32 expressions."""
    if x.is_constant:
        return list(x.value.reshape(-1).tolist())
    return [
        origin.value
        if isinstance(origin := _origin(builder, element), Constant)
        else cast(element, FLOAT32)
        for element in _elements(x)
    ]


def _elements(x: Tensor) -> list[Expression]:
    return [x(*unflatten(Index(at), x.shape)) for at in range(x.size)]


def _offset(load: Load) -> int:
    indices = (index for index in load.indices if isinstance(index, Index))
    return flatten(indices, Window.of(load).shape).constant


def _origin(builder: Builder, element: Expression) -> Expression | None:
    """The number, size or load of a fixed place that it is a copy of."""
    match element:
        case Index() | Constant():
            return element
        case Operation("cast", (operand,), dtype):
            source = operand.dtype
            keeps = (source.kind, source.is_half) == (dtype.kind, False) and dtype.bits >= 32
            return _origin(builder, operand) if keeps else None
        case Load(_, indices) if all(isinstance(index, Index) for index in indices):
            window, offset = Window.of(element), _offset(element)
            if is_open(window.size, offset):
                return None
            if window.buffer in builder.constants:
                return Constant(builder.constants[window.buffer].flat[offset].item(), element.dtype)
            draft = builder.drafts.get(window.buffer)
            if not draft or draft.kind != "map" or not (stage := draft.stage).body:
                return element
            at = dict(zip(stage.axes, unflatten(Index(offset), stage.shape), strict=True))
            return _origin(builder, rewrite(stage.body, at)) or element
    return None

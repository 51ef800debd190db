"""Operators from 8 bits to 8 bits. An input is followed by its scale and its zero point, and the
result is the float operator's, quantized."""

import math
from collections.abc import Callable
from functools import partial

from tenset.frontend.facts import require, require_at_least
from tenset.frontend.tensor import Tensor, of_size
from tenset.frontend.translate.delegation import attributes_of, standard
from tenset.frontend.translate.elementwise import div, mul, sub
from tenset.frontend.translate.microsoft.fused import CONV_ATTRIBUTES
from tenset.frontend.translate.quantized.affine import dequantized, quantized
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import FLOAT32, INT32, DType
from tenset.program.expression import Expression, apply, cast
from tenset.program.size import equal

_POOL_ATTRIBUTES = ("auto_pad", "ceil_mode", "kernel_shape", "pads", "strides")


def scalar(site: Site, number: int) -> Tensor:
    x = site[number]
    require(equal(x.size, 1), f"input {number + 1} is {list(x.shape)}, not one number")
    return x.reshape(())


def optional_scalar(site: Site, number: int) -> Tensor | None:
    return site.optional(number) and scalar(site, number)


def bytes_at(site: Site, number: int) -> Tensor:
    if (x := site[number]).stored not in ("int8", "uint8"):
        raise ValueError(f"input {number + 1} is {x.declared}, not int8 or uint8")
    return x


def _real(site: Site, number: int, x: Tensor | None = None) -> Tensor:
    """Of that input, or of `x`, which is a view of it."""
    given, scale = bytes_at(site, number), scalar(site, number + 1)
    return dequantized(site.builder, x or given, scale, optional_scalar(site, number + 2))


def _result(site: Site, y: Tensor, number: int, dtype: DType) -> Tensor:
    """By the scale that is this input."""
    scale, zero = scalar(site, number), optional_scalar(site, number + 1)
    return quantized(site.builder, y, scale, zero, dtype)


def _rounded(site: Site, steps: Tensor) -> Tensor:
    """The result of an operator of one input, where that is counted in its steps already."""
    one = site.builder.constant(1, FLOAT32)
    return quantized(site.builder, steps, one, optional_scalar(site, 4), site[0].dtype)


def _unary(operator: str, names: tuple[str, ...], site: Site, opset: int = 23) -> Tensor:
    y = standard(site, operator, _real(site, 0), opset=opset, **attributes_of(site, *names))
    return _result(site, y, 3, site[0].dtype)


def _binary(operator: str, site: Site) -> Tensor:
    y = standard(site, operator, _real(site, 0), _real(site, 3))
    return _result(site, y, 6, site[0].dtype)


def _softmax(site: Site) -> Tensor:
    """ONNX Runtime multiplies by the whole part of one over the scale."""
    opset, axis = site.attribute("opset"), site.attribute("axis", -1)
    shares = standard(site, "Softmax", _real(site, 0), opset=opset, axis=axis)
    factor = site.builder.map("steps", lambda scale: apply("floor", div(1, scale)), scalar(site, 3))
    return _rounded(site, site.builder.map("multiply", mul, shares, factor))


def _concat(site: Site) -> Tensor:
    require(len(site.inputs) % 3 == 2, "each of its parts needs a scale and a zero point")
    numbers = range(2, max(len(site.inputs), 3), 3)
    parts = [_result(site, _real(site, number), 0, site[1].dtype) for number in numbers]
    return standard(site, "Concat", *parts, axis=site.attribute("axis"))


def _where(site: Site) -> Tensor:
    y = standard(site, "Where", site[0], _real(site, 1), _real(site, 4))
    return _result(site, y, 7, site[1].dtype)


def _on_images(operator: Callable[[Site, Tensor], Tensor], site: Site, is_last: int = 0) -> Tensor:
    """`operator` takes the first input with its channels first."""
    x = bytes_at(site, 0)
    require(x.rank > 2, f"shape {list(x.shape)} is no batch of images")
    if not site.attribute("channels_last", is_last):
        return operator(site, x)
    y = operator(site, x.transpose((0, x.rank - 1, *range(1, x.rank - 1))))
    return y.transpose((0, *range(2, x.rank), 1))


def _conv(site: Site, x: Tensor) -> Tensor:
    others = map(site.optional, range(1, 9))
    return standard(site, "QLinearConv", x, *others, **attributes_of(site, *CONV_ATTRIBUTES))


def _max_pool(site: Site, x: Tensor) -> Tensor:
    return standard(site, "MaxPool", x, **attributes_of(site, *_POOL_ATTRIBUTES, "dilations"))


def _average_pool(site: Site, x: Tensor) -> Tensor:
    attributes = attributes_of(site, *_POOL_ATTRIBUTES, "count_include_pad")
    y = standard(site, "AveragePool", real := _real(site, 0, x), **attributes)
    is_explicit = not (attributes["auto_pad"] or "").startswith("SAME")
    if attributes["ceil_mode"] and attributes["count_include_pad"] and is_explicit:
        # Unlike AveragePool, it also counts the part of a window that is past the padding.
        rank = x.rank - 2
        pads, strides = attributes["pads"] or [0] * 2 * rank, attributes["strides"] or [1] * rank
        ends = [pad + stride - 1 for pad, stride in zip(pads[rank:], strides, strict=True)]
        attributes |= {"ceil_mode": 0, "pads": [*pads[:rank], *ends]}
        y = standard(site, "AveragePool", real, **attributes).view(y.shape, lambda *at: at)
    return _result(site, y, 3, x.dtype)


def _global_average_pool(site: Site, x: Tensor) -> Tensor:
    """The sum is taken in integers."""
    builder, count = site.builder, math.prod(x.shape[2:])
    require_at_least(count, 1, f"shape {list(site[0].shape)} has no pixels")
    total = builder.reduce("sum", x, range(2, x.rank), term=lambda q: cast(q, INT32))

    def steps(total: Expression, zero: Expression, own: Expression, new: Expression) -> Expression:
        centred = sub(total, mul(cast(zero, INT32), of_size(count, INT32)))
        return mul(cast(centred, FLOAT32), div(own, mul(new, of_size(count, FLOAT32))))

    scalars = (scalar(site, number) for number in (2, 1, 3))
    return _rounded(site, builder.map("average", steps, total, *scalars))


TRANSLATORS: dict[str, Translator] = {
    "DequantizeLinear": lambda site: standard(
        site, "DequantizeLinear", site[0], site[1], site.optional(2), **attributes_of(site, "axis")
    ),
    "NhwcMaxPool": partial(_on_images, _max_pool, is_last=1),
    "QLinearAdd": partial(_binary, "Add"),
    "QLinearAveragePool": partial(_on_images, _average_pool),
    "QLinearConcat": _concat,
    "QLinearConv": partial(_on_images, _conv),
    "QLinearGlobalAveragePool": partial(_on_images, _global_average_pool),
    "QLinearLeakyRelu": partial(_unary, "LeakyRelu", ("alpha",)),
    "QLinearMul": partial(_binary, "Mul"),
    "QLinearReduceMean": partial(_unary, "ReduceMean", ("axes", "keepdims"), opset=13),
    "QLinearSigmoid": partial(_unary, "Sigmoid", ()),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": lambda site: standard(
        site, "QuantizeLinear", site[0], site[1], site.optional(2), **attributes_of(site, "axis")
    ),
}

"""Matrix products in integers, and the layers that are made of them."""

from collections.abc import Callable
from dataclasses import replace

from onnx import NodeProto

from tenset.frontend.facts import require
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.containers import row_of
from tenset.frontend.translate.delegation import attributes_of, standard
from tenset.frontend.translate.elementwise import add, less, mul, select
from tenset.frontend.translate.heads import require_shape
from tenset.frontend.translate.microsoft.attention import attention_of_projections
from tenset.frontend.translate.microsoft.qlinear import bytes_at, optional_scalar, scalar
from tenset.frontend.translate.quantized.affine import (
    dequantized,
    dynamically_quantized,
    quantized,
)
from tenset.frontend.translate.recurrent import recurrent_layer
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import FLOAT32
from tenset.program.expression import cast

Operand = tuple[Tensor, Tensor, Tensor | None]  # integers, their scale and their zero point


def _product(site: Site, a: Operand, b: Operand, bias: Tensor | None = None) -> Tensor:
    """In floats. Either scale may be any tensor that broadcasts to the result."""
    builder = site.builder
    total = standard(site, "MatMulInteger", a[0], b[0], a[2], b[2])
    scale = builder.map("multiply", mul, a[1], b[1]).broadcast(total.shape)
    result = builder.map("multiply", lambda t, s: mul(cast(t, FLOAT32), s), total, scale)
    return builder.map("add", add, result, bias.broadcast(result.shape)) if bias else result


def _matmul_integer_to_float(site: Site) -> Tensor:
    a, b = ((bytes_at(site, n), site[2 + n], site.optional(4 + n)) for n in (0, 1))
    return _product(site, a, b, site.optional(6))


def _dynamic_quantize_matmul(site: Site) -> Tensor:
    b = bytes_at(site, 1), site[2], site.optional(3)
    return _product(site, dynamically_quantized(site.builder, site[0]), b, site.optional(4))


def _gemm(site: Site) -> Tensor:
    """Its bias is in the steps of the sum, so alpha scales both."""
    builder, alpha = site.builder, site.attribute("alpha", 1.0)
    require_shape(bytes_at(site, 0), "A", None, None)
    require_shape(bytes_at(site, 3), "B", None, None)
    scale = builder.map("scale", lambda x: x * alpha, scalar(site, 1))
    a = dequantized(builder, site[0], scale, optional_scalar(site, 2))
    columns = 0 if site.attribute("transB", 0) else 1
    b = dequantized(builder, site[3], site[4], site.optional(5), columns)
    if bias := site.optional(6):
        bias = bias.broadcast((*bias.shape[:-1], b.shape[columns]))
        bias_scale = builder.map("scale", mul, scale, site[4])
        bias = dequantized(builder, bias, bias_scale, None, bias.rank - 1)
    y = standard(site, "Gemm", a, b, bias, **attributes_of(site, "transA", "transB"))
    if not site.optional(7):
        return y
    return quantized(builder, y, scalar(site, 7), optional_scalar(site, 8), site[0].dtype)


def _attention(site: Site) -> list[Tensor]:
    """Only its projections are quantized."""
    require_shape(site[0], "input", None, None, None)
    require_shape(site[1], "weight", site[0].shape[2], None)
    require_shape(site[2], "bias", site[1].shape[1])
    x = bytes_at(site, 0), scalar(site, 3), optional_scalar(site, 6)
    projected = _product(site, x, (bytes_at(site, 1), site[4], site.optional(7)), site[2])
    as_floats = [projected, None, None, site.optional(5), site.optional(8)]
    return attention_of_projections(replace(site, inputs=[*as_floats]))


def _without_idle_steps(site: Site) -> Tensor:
    """Zeros past the longest row's end, so that those steps are no part of the input's range."""
    require_shape(x := site[0], "X", None, None, None)
    if not (lengths := site.optional(4)) or not lengths.size:
        return x
    longest = site.builder.reduce("max", lengths, range(lengths.rank), "max").reshape(())
    return site.builder.compute(
        "active",
        x.shape,
        lambda t, *at: select(less(cast(t, longest.dtype), longest()), x(t, *at), 0),
    )


def _lstm(site: Site) -> list[Tensor]:
    """It quantizes all of its input at once, and the state at each step. Its weights have their
    last two axes swapped, and a scale for each direction, or for each of its gates."""
    builder = site.builder
    for name, number in (("W", 1), ("R", 2)):
        require_shape(bytes_at(site, number), name, None, None, None)
        directions, _, gates = site[number].shape
        for x in (site[6 + 2 * number], site[7 + 2 * number]):
            why = f"a scale or zero point of {list(x.shape)} does not fit its input `{name}`"
            require(x.shape in ((directions,), (directions, gates)), why)

    def product(number: int, direction: int) -> Callable[[Tensor], Tensor]:
        numbers = (number, 6 + 2 * number, 7 + 2 * number)
        weight, scale, zero = (builder.copy(row_of(site[n], direction)) for n in numbers)
        return lambda x: _product(site, dynamically_quantized(builder, x), (weight, scale, zero))

    node = NodeProto(op_type="LSTM", output=site.node.output, attribute=site.node.attribute)
    weights = (site[number].transpose((0, 2, 1)) for number in (1, 2))
    inputs = [_without_idle_steps(site), *weights, *site.inputs[3:8]]
    return recurrent_layer(replace(site, node=node, inputs=inputs), product=product)


TRANSLATORS: dict[str, Translator] = {
    "DynamicQuantizeLSTM": _lstm,
    "DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "MatMulIntegerToFloat": _matmul_integer_to_float,
    "QAttention": _attention,
    "QGemm": _gemm,
}

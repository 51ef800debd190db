"""Matrix products in integers, and the layers that are made of them."""

from dataclasses import replace

from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.delegation import attributes_of, standard
from tenset.frontend.translate.elementwise import add, mul
from tenset.frontend.translate.heads import require_shape
from tenset.frontend.translate.microsoft.attention import attention_of_projections
from tenset.frontend.translate.microsoft.qlinear import bytes_at, optional_scalar, scalar
from tenset.frontend.translate.quantized.affine import (
    dequantized,
    dynamically_quantized,
    quantized,
)
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import FLOAT32
from tenset.program.expression import cast

Operand = tuple[Tensor, Tensor, Tensor | None]  # integers, their scale and their zero point


def scaled_product(site: Site, a: Operand, b: Operand, bias: Tensor | None = None) -> Tensor:
    """In floats. Either scale may be any tensor that broadcasts to the result."""
    builder = site.builder
    total = standard(site, "MatMulInteger", a[0], b[0], a[2], b[2])
    scale = builder.map("multiply", mul, a[1], b[1]).broadcast(total.shape)
    result = builder.map("multiply", lambda t, s: mul(cast(t, FLOAT32), s), total, scale)
    return builder.map("add", add, result, bias.broadcast(result.shape)) if bias else result


def _matmul_integer_to_float(site: Site) -> Tensor:
    a, b = ((bytes_at(site, n), site[2 + n], site.optional(4 + n)) for n in (0, 1))
    return scaled_product(site, a, b, site.optional(6))


def _dynamic_quantize_matmul(site: Site) -> Tensor:
    b = bytes_at(site, 1), site[2], site.optional(3)
    return scaled_product(site, dynamically_quantized(site.builder, site[0]), b, site.optional(4))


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
    projected = scaled_product(site, x, (bytes_at(site, 1), site[4], site.optional(7)), site[2])
    as_floats = [projected, None, None, site.optional(5), site.optional(8)]
    return attention_of_projections(replace(site, inputs=[*as_floats]))


TRANSLATORS: dict[str, Translator] = {
    "DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "MatMulIntegerToFloat": _matmul_integer_to_float,
    "QAttention": _attention,
    "QGemm": _gemm,
}

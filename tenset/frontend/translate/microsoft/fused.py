"""Activations, products and convolutions with their neighbours, and other names for operators."""

from functools import partial
from typing import Any

from tenset.frontend.facts import require
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.delegation import attributes_of, standard, translator_of
from tenset.frontend.translate.elementwise import add, mul, scale_and_shift
from tenset.frontend.translate.heads import require_shape
from tenset.frontend.translate.site import Site, Translator
from tenset.program.expression import apply

CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_ACTIVATIONS = {  # with the attributes that FusedConv lists without their names
    **dict.fromkeys("HardSwish Relu Sigmoid Softplus Softsign Tanh".split(), ()),
    **dict.fromkeys("Elu LeakyRelu ThresholdedRelu".split(), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _biased(site: Site, x: Tensor, bias: Tensor | None) -> Tensor:
    if bias:
        require_shape(bias, "bias", x.shape[-1])
    return scale_and_shift(site.builder, x, None, bias)


def _gelu(approximate: str, site: Site) -> Tensor:
    return standard(site, "Gelu", _biased(site, site[0], site.optional(1)), approximate=approximate)


def _quick_gelu(site: Site) -> Tensor:
    alpha = site.attribute("alpha", 1.702)
    return site.builder.map(
        "quick_gelu", lambda x: mul(x, apply("sigmoid", x if alpha == 1 else x * alpha)), site[0]
    )


def _bias_split_gelu(site: Site) -> Tensor:
    x = _biased(site, site[0], site[1])
    half = x.shape[-1] // 2
    require(x.shape[-1] == 2 * half, f"{x.shape[-1]} channels have no halves")
    values, gates = (x.part(x.rank - 1, start, half) for start in (0, half))
    return site.builder.map("multiply", mul, values, standard(site, "Gelu", gates))


def _bias_softmax(site: Site) -> Tensor:
    total = site.builder.map("add", add, site[0], site[1].broadcast(site[0].shape))
    return standard(site, "Softmax", total, axis=site.axis(1), opset=11)  # over all later axes


def _fused_matmul(site: Site) -> Tensor:
    def operand(x: Tensor, letter: str) -> Tensor:
        order = list(range(x.rank))
        if site.attribute(f"transBatch{letter}", 0):
            require(site[0].rank == site[1].rank > 2, "it transposes a batch that it lacks")
            order = [*order[1:-1], 0, order[-1]]
        if site.attribute(f"trans{letter}", 0):
            order[-2:] = reversed(order[-2:])
        return x.transpose(order)

    result = standard(site, "MatMul", operand(site[0], "A"), operand(site[1], "B"))
    alpha = site.attribute("alpha", 1.0)
    return result if alpha == 1 else site.builder.map("scale", lambda x: x * alpha, result)


def _activation(site: Site) -> tuple[str, tuple[str, ...]]:
    if not (name := site.attribute("activation", "")):
        return "Identity", ()
    if name not in _ACTIVATIONS:
        raise NotImplementedError(f"its activation {name} is not supported")
    return name, _ACTIVATIONS[name]


def _fused_gemm(site: Site) -> Tensor:
    name, keys = _activation(site)
    attributes = attributes_of(site, "alpha", "beta", "transA", "transB")
    result = standard(site, "Gemm", site[0], site[1], site.optional(2), **attributes)
    settings = {key: site.attribute(f"activation_{key}", None) for key in keys}
    return standard(site, name, result, **settings)


def _conv(site: Site, x: Tensor, weight: Tensor) -> Tensor:
    attributes = attributes_of(site, *CONV_ATTRIBUTES)
    return standard(site, "Conv", x, weight, site.optional(2), **attributes)


def _fused_conv(site: Site) -> Tensor:
    (name, keys), result = _activation(site), _conv(site, site[0], site[1])
    if summand := site.optional(3):
        require_shape(summand, "Z", *result.shape)
        result = site.builder.map("add", add, result, summand)
    settings: dict[str, Any] = dict(
        zip(keys, site.attribute("activation_params", ()), strict=False)
    )
    return standard(site, name, result, **settings)


def _nhwc_conv(site: Site) -> Tensor:
    x, weight = (t.transpose((0, t.rank - 1, *range(1, t.rank - 1))) for t in (site[0], site[1]))
    return _conv(site, x, weight).transpose((0, *range(2, x.rank), 1))


def _alias(operator: str, site: Site) -> Any:
    return translator_of(operator)(site)


TRANSLATORS: dict[str, Translator] = {
    **{name: partial(_alias, name) for name in ("GatherND", "Pad", "Trilu")},
    "BiasAdd": lambda site: site.builder.map("add", add, _biased(site, site[0], site[1]), site[2]),
    "BiasGelu": partial(_gelu, "none"),
    "BiasSoftmax": _bias_softmax,
    "BiasSplitGelu": _bias_split_gelu,
    "ExpandDims": partial(_alias, "Unsqueeze"),
    "FastGelu": partial(_gelu, "tanh"),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": partial(_gelu, "none"),
    "NhwcConv": _nhwc_conv,
    "QuickGelu": _quick_gelu,
    "Range": lambda site: standard(
        site, "Range", site[0], site[1], site.optional(2) or site.builder.constant(1, site[0].dtype)
    ),
    "TransposeMatMul": _fused_matmul,
}

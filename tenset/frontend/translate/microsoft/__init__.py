"""The operators that ONNX Runtime's optimizers, quantizers and model builders write. Its CPU
kernels say what they mean; frontend/microsoft_operators.py has what others need to know."""

from tenset.frontend.microsoft_operators import DOMAIN
from tenset.frontend.translate.microsoft import (
    attention,
    fused,
    grouped_attention,
    integer_products,
    normalization,
    qlinear,
    quantized_lstm,
    quantized_tables,
)
from tenset.frontend.translate.site import Translator

TRANSLATORS: dict[str, Translator] = {
    **{
        f"{DOMAIN}.{name}": translator
        for module in (
            attention,
            fused,
            grouped_attention,
            integer_products,
            normalization,
            qlinear,
            quantized_lstm,
            quantized_tables,
        )
        for name, translator in module.TRANSLATORS.items()
    },
    "SimplifiedLayerNormalization": normalization.simplified_layer_norm,  # in the default domain
}

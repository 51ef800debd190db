"""A translator for each ONNX operator. To add one, write a function and list it in its file."""

from tenset.frontend.translate import (
    convolution,
    detection,
    determinant,
    elementwise,
    gather,
    matmul,
    microsoft,
    movement,
    ngrams,
    normalization,
    pool,
    random_numbers,
    recurrent,
    reduction,
    resize,
    sampling,
    scatter,
    selection,
    sequences,
    slicing,
    spectra,
)
from tenset.frontend.translate.quantized import operators as quantized
from tenset.frontend.translate.quantized.patterns import PATTERNS, Pattern
from tenset.frontend.translate.site import Translator


def _trying(pattern: Pattern, plain: Translator) -> Translator:
    return lambda site: (site.builder.is_quantized and pattern(site, plain)) or plain(site)


TRANSLATORS: dict[str, Translator] = {
    name: translator
    for module in (
        convolution,
        detection,
        determinant,
        elementwise,
        gather,
        matmul,
        movement,
        ngrams,
        normalization,
        pool,
        quantized,
        recurrent,
        random_numbers,
        reduction,
        resize,
        sampling,
        scatter,
        selection,
        sequences,
        slicing,
        spectra,
    )
    for name, translator in module.TRANSLATORS.items()
}
TRANSLATORS |= microsoft.TRANSLATORS
TRANSLATORS |= {name: _trying(pattern, TRANSLATORS[name]) for name, pattern in PATTERNS.items()}
# Of a constant of any type, these give a view and no copy, or check the size first. And a weight
# that is dequantized must keep its integers.
KEEP_VIEWS = frozenset(
    """Constant ConstantOfShape DequantizeLinear Expand Flatten Identity Range Reshape Shape Size
    Squeeze Tile Transpose Unsqueeze com.microsoft.DequantizeLinear""".split()
)

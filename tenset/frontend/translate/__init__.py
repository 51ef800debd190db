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
from tenset.frontend.translate.site import Translator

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
# Of a constant of any type, these give a view and no copy, or check the size first.
KEEP_VIEWS = frozenset(
    """Constant ConstantOfShape Expand Flatten Identity Range Reshape Shape Size Squeeze Tile
    Transpose Unsqueeze""".split()
)

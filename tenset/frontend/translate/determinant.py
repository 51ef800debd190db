"""Det."""

import math

from tenset.frontend.facts import require, require_equal
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.natives import call
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import FLOAT64
from tenset.program.natives.elements import type_number


def _determinant(site: Site) -> Tensor:
    x = site[0]
    why = f"{x.dtype} {list(x.shape)} is no square matrix of floats"
    require(x.rank > 1 and x.dtype.is_float, why)
    require_equal(x.shape[-2], x.shape[-1], why)
    return call(
        site.builder,
        "determinant",
        [x],
        [(x.shape[:-2], x.dtype), (x.shape[-2:], FLOAT64)],
        [type_number(x.dtype), math.prod(x.shape[:-2]), x.shape[-1]],
    )[0]


TRANSLATORS: dict[str, Translator] = {"Det": _determinant}

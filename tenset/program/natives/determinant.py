"""The twin of determinant.c, which says what the arguments are."""

from collections.abc import Sequence

import numpy as np

Arrays = Sequence[np.ndarray]


def determinant(inputs: Arrays, outputs: Arrays, numbers: Sequence[int], _: Sequence[float]) -> int:
    with np.errstate(all="ignore"):
        outputs[0][...] = np.linalg.det(inputs[0].astype(np.float64))
    return 0

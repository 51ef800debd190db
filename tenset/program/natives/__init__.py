"""Irregular algorithms, which have no schedule to search. Each is written in C for libraries, as

    int tenset_NAME(void *const *buffers, const int64_t *numbers, const double *reals)

in runtime/driver/natives/NAME.c, and here again with NumPy. The buffers are the inputs and then the
outputs, and anything but 0 refuses the inputs.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tenset.program.natives import detection, determinant, fft, scatter, selection

# It takes the inputs, the outputs to fill, the numbers and the reals.
Twin = Callable[[Sequence[np.ndarray], Sequence[np.ndarray], Sequence[int], Sequence[float]], int]

NATIVES: dict[str, Twin] = {
    "determinant": determinant.determinant,
    "fft": fft.fft,
    "max_roi_pool": detection.max_roi_pool,
    "non_max_suppression": detection.non_max_suppression,
    "nonzero": selection.nonzero,
    "roi_align": detection.roi_align,
    "scatter_elements": scatter.scatter_elements,
    "scatter_nd": scatter.scatter_nd,
    "unique": selection.unique,
}

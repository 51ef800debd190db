"""Named arrays as one part of a model's file. It holds no pickle, so loading runs no code."""

import io
import zipfile
from collections.abc import Mapping

import numpy as np

Arrays = dict[str, np.ndarray]


def arrays_to_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    """In NumPy's .npz format, with no dates, so that equal arrays give equal bytes."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.asarray(array), allow_pickle=False)
    return buffer.getvalue()


def arrays_from_bytes(content: bytes) -> Arrays:
    return dict(np.load(io.BytesIO(content), allow_pickle=False))

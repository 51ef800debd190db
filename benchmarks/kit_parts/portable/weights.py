"""Make a network's weights from a seed, and then a library's by the recipes of ../recipes.py.

The bits are the same with any NumPy. They come from PCG64's raw stream, which NumPy promises never
to change, by single additions and multiplications, and never through BLAS.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

_BITS = 24  # that a float32 holds exactly


def digest_of(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype.str} {array.shape}".encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:20]


class Arrays:
    """A kit's, by their digests, so that each is stored once."""

    def __init__(self, kit: Path) -> None:
        self._folder = kit / "arrays"

    def put(self, array: np.ndarray) -> str:
        self._folder.mkdir(exist_ok=True)
        if not (path := self._folder / f"{digest_of(array)}.npz").exists():
            np.savez_compressed(path, array=array)
        return path.stem

    def get(self, digest: str) -> np.ndarray:
        with np.load(self._folder / f"{digest}.npz", allow_pickle=False) as file:
            return file["array"]

    def put_order(self, places: np.ndarray) -> str:
        """Loops make their steps repeat, so those shrink some hundred times."""
        return self.put(np.diff(places, prepend=np.int32(0)))

    def order(self, digest: str) -> np.ndarray:
        return np.cumsum(self.get(digest), dtype=np.intp)


def seeded_values(seeded: Sequence[dict], seed: int) -> np.ndarray:
    """Those of all the tensors, one after another. Each is uniform in its range."""
    stream = np.random.PCG64(seed)
    values = np.empty(sum(math.prod(each["shape"]) for each in seeded), np.float32)
    for each in seeded:
        tensor = tensor_of(each, values).reshape(-1)
        words = stream.random_raw((tensor.size + 1) // 2).view("<u4")[: tensor.size]
        tensor[:] = words >> np.uint32(32 - _BITS)
        tensor *= np.float32((each["high"] - each["low"]) / 2**_BITS)
        tensor += np.float32(each["low"])
    return values


def tensor_of(seeded: dict, values: np.ndarray) -> np.ndarray:
    return values[seeded["start"] :][: math.prod(seeded["shape"])].reshape(seeded["shape"])


def library_weights(
    recipes: Sequence[dict], values: np.ndarray, arrays: Arrays
) -> Iterator[tuple[int, np.ndarray]]:
    """Each one's offset, and its flat elements."""
    order = functools.lru_cache(8)(arrays.order)  # layers repeat
    for recipe in recipes:
        if "stored" in recipe:
            weight = arrays.get(recipe["stored"])
        else:
            weight = values[recipe["start"] : recipe["stop"]]
        if "order" in recipe:
            weight = weight.take(order(recipe["order"]))
        if "mask" in recipe:
            is_set, elements = arrays.get(recipe["mask"]), weight
            weight = np.zeros(is_set.size, elements.dtype)
            weight[is_set] = elements
        if transform := recipe.get("transform"):
            taps = weight.reshape(transform["shape"]).transpose(transform["axes"])
            weight = _product(arrays.get(transform["matrix"]), taps)
        if "packing" in recipe:
            weight = weight.take(order(recipe["packing"]))
        yield recipe["offset"], weight


def _product(matrix: np.ndarray, taps: np.ndarray) -> np.ndarray:
    taps = taps.reshape(matrix.shape[1], -1)
    product = np.zeros((len(matrix), taps.shape[1]), np.float32)
    for row, column in zip(*np.nonzero(matrix), strict=True):
        product[row] += matrix[row, column] * taps[column]
    return product.reshape(-1)

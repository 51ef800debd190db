"""Arrays of the values on which arithmetic goes wrong."""

import numpy as np

_SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, 1e-30, -1e9, 88.5, -100, 3e38)
NUMBERS = (0.0, 1, -1, 2, 3, 0.5, 0.1, 7, 41, 49, 6, -1e9, 48**0.5, 1e-3)


def hard_array(random: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if dtype == "bool":
        return np.asarray(random.random(shape) < random.choice([0, 0.5, 1]))
    if "int" in dtype:  # an unsigned type gets the negative ones as its largest
        reach = random.choice([2, 5, 5, 50, 50, np.iinfo(dtype.lstrip("u")).max - 1])
        return np.asarray(random.integers(-reach, reach + 1, shape)).astype(dtype)
    match random.integers(7):
        case 0:
            values = random.standard_normal(shape) * random.choice([1e-4, 1, 1, 10, 100])
        case 1 | 2:
            values = random.integers(-9, 10, shape) * random.choice([1, 1, 3, 7, 41, 49, 0.5])
        case 3:  # flat rows
            rows = random.choice([1500.3, 41, 0.1, -7, 0, -1e9], (*shape[:-1], 1)[: len(shape)])
            values = np.broadcast_to(rows, shape)
        case 4:  # a mask
            values = np.where(random.random(shape) < 0.4, -1e9, random.standard_normal(shape))
        case 5:
            values = random.random(shape) + 0.1
        case _:
            values = random.choice(_SPECIAL, shape)
    is_special = random.random(shape) < random.choice([0, 0, 0.02, 0.2])
    return np.asarray(np.where(is_special, random.choice(_SPECIAL, shape), values), dtype)

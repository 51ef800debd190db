"""Each approximated function's largest error, in ulps, over all of float32 or every n-th value.

    python -m benchmarks.ulps [--step 1]

The operator is compiled from ONNX at each width that this CPU has, and compared with float64.
"""

import argparse
from collections.abc import Callable, Iterable

import numpy as np
import onnx
import scipy.special

from tenset.frontend.importer import import_network
from tests.compiling import TARGETS, compiled

_BLOCK = 1 << 16
_LARGEST = float(np.finfo(np.float32).max)


def _gelu_by_tanh(x: np.ndarray) -> np.ndarray:
    return x * scipy.special.expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))


FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Erf": scipy.special.erf,
    "Tanh": np.tanh,
    "Sigmoid": scipy.special.expit,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Gelu": lambda x: x * scipy.special.ndtr(x),
    'Gelu<approximate="tanh">': _gelu_by_tanh,
}


def every(step: int) -> Iterable[np.ndarray]:
    """Blocks of every `step`-th bit pattern, NaNs and subnormals included."""
    for start in range(0, 1 << 32, step * _BLOCK):
        yield (start + step * np.arange(_BLOCK)).astype(np.uint32).view(np.float32)


def largest_errors(operator: str, blocks: Iterable[np.ndarray]) -> tuple[float, float]:
    """Where the exact result is at least 1e-30 in size, and anywhere. A wrong NaN is infinite."""
    graph = f"g (float[{_BLOCK}] x) => (y) {{ y = {operator}(x) }}"
    text = f'<ir_version: 10, opset_import: ["": 20]> {graph}'
    network = import_network(onnx.parser.parse_model(text), operator)
    kernels, usual, anywhere = [compiled(network, lanes) for lanes in TARGETS], 0.0, 0.0
    for block in blocks:
        x = np.resize(block, _BLOCK)
        with np.errstate(all="ignore"):
            # Infinity counts as one more than the largest number.
            exact = np.clip(FUNCTIONS[operator](x.astype(float)), -(2.0**128), 2.0**128)
            ulp = np.ldexp(
                1.0, np.maximum(np.frexp(np.minimum(abs(exact), _LARGEST))[1] - 24, -149)
            )
            ulp[exact == 0] = 2.0**-149
            is_nan, is_usual = np.isnan(exact), ~(abs(exact) < 1e-30)
            for kernel in kernels:
                ours = np.clip(kernel([x])[0].astype(float), -(2.0**128), 2.0**128)
                errors = np.where(
                    np.isnan(ours) == is_nan, np.fmax(abs(ours - exact) / ulp, 0), np.inf
                )
                usual = max(usual, errors.max(where=is_usual, initial=0))
                anywhere = max(anywhere, errors.max())
    return usual, anywhere


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=list(FUNCTIONS))
    parser.add_argument("--step", type=int, default=1)
    arguments = parser.parse_args()
    print(
        f"At {sorted(TARGETS)} lanes.\n\n| operator | results from 1e-30 up | all |\n|---|--:|--:|"
    )
    for operator in arguments.operators:
        usual, anywhere = largest_errors(operator, every(arguments.step))
        print(f"| {operator} | {usual:.2f} | {anywhere:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""How far a result may be from its reference, by the least precise float type that it went through.

Each figure is of `reference.relative_error`. Integers and bools alone must be exact.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tenset.program.dtype import DType


class Tolerance(NamedTuple):
    kernel: float  # against NumPy, on the same graph
    network: float  # against ONNX Runtime, which rounds at other places


TOLERANCES: dict[str, Tolerance] = {
    DType.FLOAT64: Tolerance(1e-11, 1e-6),  # ONNX's attributes and many constants are float32
    DType.FLOAT32: Tolerance(2e-4, 1e-3),  # Winograd's F(4x4) needs 5e-5
    DType.FLOAT16: Tolerance(2e-3, 1e-2),  # a kernel gets two steps of the largest value
    DType.BFLOAT16: Tolerance(1.6e-2, 5e-2),
}


def tolerance_for(dtypes: Iterable[str]) -> Tolerance:
    return max((TOLERANCES[each] for each in dtypes if each in TOLERANCES), default=Tolerance(0, 0))

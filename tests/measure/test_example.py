import numpy as np

from tenset.measure.example import TOLERANCE, Example
from tenset.program.expression import apply
from tenset.program.graph import ComputeGraph, compute, placeholder


def test_other_rounding_is_excused_next_to_a_threshold_and_a_wrong_element_is_not():
    x = placeholder("x", (1 << 18,))
    y = compute("y", x.shape, lambda i: apply("floor", x(i) * 999.9))
    example = Example(ComputeGraph.of([x, y], ["x", "y"]))
    rounded_otherwise = np.floor(example.inputs[0].astype(np.float64) * 999.901)
    assert (rounded_otherwise != example.output).any()
    example.output[...] = rounded_otherwise
    assert example.error() <= TOLERANCE
    example.output[5] += 1
    assert example.error() > TOLERANCE

"""Each operation in each type that it accepts: kernels against the evaluator, on extreme values."""

import numpy as np
import pytest

from tenset.backend.cuda import nvcc
from tenset.backend.cuda.text import WRITERS
from tenset.backend.kernel import compile_kernel
from tenset.backend.operations import EMITTERS
from tenset.errors import ProgramError
from tenset.measure.gpu_trial import gpu_target
from tenset.measure.jit import load_kernel
from tenset.program.dots import DOTS
from tenset.program.dtype import FLOAT32, HALVES, UINT32, DType, Kind
from tenset.program.evaluate import FUNCTIONS, evaluate
from tenset.program.expression import apply, bitcast, cast
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.operations import CONVERSIONS, MATH, OPERATIONS
from tests import gpu_runs
from tests.compiling import TARGETS
from tests.extremes import extremes, pairs

WIDEST = max(TARGETS)
COMPUTED = [dtype for dtype in DType if not dtype.is_half]


def graph_of(inputs, dtype, rows):
    """Row n of its output is `rows(*elements)[n]`."""
    sources = [placeholder(f"x{at}", x.shape, dtype) for at, x in enumerate(inputs)]

    def element(row, i):
        return (
            apply("pick", row, *values)
            if len(values := rows(*(x(i) for x in sources))) > 1
            else values[0]
        )

    count = len(rows(*(x(0) for x in sources)))
    stages = [*sources, compute("y", (count, len(inputs[0])), element)]
    return ComputeGraph.of(stages, [stage.name for stage in stages])


def on_cpu(graph, inputs, lanes=WIDEST):
    """In vectors, and where the length is odd, in a scalar at the end."""
    last = len(graph.stages) - 1
    kernel = compile_kernel(graph, [["AN", last, 0, 1], ["AN", last, 1, 2]], TARGETS[lanes]).kernel
    output = np.empty(graph.output.shape, graph.output.dtype.storage)
    assert not load_kernel(kernel)(*(each.ctypes.data for each in (*inputs, output)), 0)
    return output


def operations_on(dtype):
    def rows(a, b):
        divisor = b
        if dtype.is_integer:  # the CPU traps on 0, and on the lowest integer over -1
            divisor = apply("select", apply("le", apply("add", b, 1), 1), apply("bit_or", b, 1), b)
            divisor = apply("select", apply("eq", apply("bit_not", divisor), 0), 5, divisor)
        results = []
        for name, (count, accepts, _, selector) in OPERATIONS.items():
            is_division = name.endswith(("div", "mod"))
            is_open = dtype.is_float and name.startswith("floor") and is_division
            # These take only words, or only numbers that an int32 holds.
            is_open |= (
                name == "nearest" or (name in DOTS and dtype != UINT32) or name == "dot_short"
            )
            if dtype.kind in accepts and not (selector or name in CONVERSIONS or is_open):
                results.append(
                    cast(apply(name, *(a, divisor if is_division else b)[:count]), dtype)
                )
        return [*results, apply("select", apply("lt", a, b), a, b)]

    return rows


def assert_same(dtype, ours, theirs):
    if not dtype.is_float:
        np.testing.assert_array_equal(ours, theirs, strict=True)
        return
    step = 2.0 ** (1 - dtype.precision)
    np.testing.assert_allclose(ours, theirs, 32 * step, 4 / dtype.largest, strict=True)


def test_the_evaluator_and_both_emitters_cover_the_table():
    assert FUNCTIONS.keys() == OPERATIONS.keys() - CONVERSIONS
    assert EMITTERS.keys() - {"product"} == OPERATIONS.keys() - {"if", "pick"}
    assert WRITERS.keys() - {"product"} == OPERATIONS.keys()
    assert set(MATH) < OPERATIONS.keys()


@pytest.mark.parametrize("dtype", COMPUTED)
def test_operations_have_the_evaluators_values(dtype):
    inputs = [np.append(each, each[: 1 - len(each) % 2]) for each in pairs(dtype)]
    graph = graph_of(inputs, dtype, operations_on(dtype))
    assert_same(dtype, on_cpu(graph, inputs), evaluate(graph, inputs))


@pytest.mark.parametrize("dtype", [DType.FLOAT64, DType.INT8, DType.UINT16, DType.UINT64])
def test_cuda_has_them_too(gpu, dtype):
    graph = graph_of(inputs := pairs(dtype), dtype, operations_on(dtype))
    output = np.empty(graph.output.shape, dtype.storage)
    gpu_runs.run(nvcc.compile_kernel(graph, [], gpu_target()), graph, inputs, output)
    assert_same(dtype, output, evaluate(graph, inputs))


def test_cuda_refuses_halves(gpu):
    graph = graph_of([np.zeros(4)], DType.FLOAT16, lambda x: [cast(x, FLOAT32)])
    with pytest.raises(ProgramError, match="no half-precision"):
        nvcc.compile_kernel(graph, [], gpu_target())


@pytest.mark.parametrize("source", DType)
def test_every_cast_has_the_evaluators_bits(source):
    def bits(x, dtype):
        """As a uint64. All NaNs are one."""
        value = cast(x, dtype)
        result = cast(bitcast(value, DType(f"uint{dtype.bits}")), DType.UINT64)
        number = cast(value, dtype.arithmetic)
        return apply("select", apply("eq", number, number), result, 1)

    inputs = [np.resize(extremes(source), 33)]
    graph = graph_of(inputs, source, lambda x: [bits(x, dtype) for dtype in DType])
    np.testing.assert_array_equal(on_cpu(graph, inputs, min(TARGETS)), evaluate(graph, inputs))


@pytest.mark.parametrize("dtype", [each for each in DType if each.kind in Kind.INTEGER])
def test_a_float_that_fits_is_truncated(dtype):
    numbers = [x for x in (*extremes(dtype).tolist(), 2**63 + 2**11) if float(x) == x]
    numbers = [x for x in numbers if dtype.range[0] <= x <= dtype.range[1]]
    inputs = [np.array([*numbers, 2.9, -0.9], np.float64)]
    graph = graph_of(inputs, DType.FLOAT64, lambda x: [cast(x, dtype)])
    assert evaluate(graph, inputs)[0].tolist() == [*numbers, 2, 0]


@pytest.mark.parametrize("lanes", TARGETS)
@pytest.mark.parametrize("half", sorted(HALVES))
def test_every_half_is_widened_exactly_and_every_tie_goes_to_even(half, lanes):
    every = np.arange(1 << 16, dtype=np.uint16).view(half.storage)
    with np.errstate(all="ignore"):
        numbers = half.from_storage(every)
        middles = (numbers[:-1] / 2 + numbers[1:] / 2).astype(np.float32)
        near = [np.nextafter(middles, np.float32(side)) for side in (np.inf, -np.inf)]
    ours = on_cpu(graph_of([every], half, lambda x: [cast(x, FLOAT32)]), [every], lanes)[0]
    np.testing.assert_array_equal(ours, numbers)
    assert np.array_equal(np.signbit(ours), np.signbit(numbers))
    given = np.concatenate([numbers, middles, *near, extremes(FLOAT32), np.float32([65519, 65520])])
    ours = on_cpu(graph_of([given], FLOAT32, lambda x: [cast(x, half)]), [given], lanes)[0]
    is_number, expected = given == given, half.to_storage(given)
    assert np.array_equal(ours.view("u2")[is_number], expected.view("u2")[is_number])
    assert np.isnan(half.from_storage(ours)[~is_number]).all()

"""Each type's tolerance passes what is right, and still catches what is wrong."""

import numpy as np
import pytest

from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.source import ModelSource
from tenset.measure.check import Check
from tenset.measure.example import Example, tolerance_of
from tenset.measure.reference import example_inputs, relative_error
from tenset.measure.tolerance import TOLERANCES
from tenset.program.dtype import DType
from tenset.runtime.ports import Port
from tests.typed_models import typed_cnn, typed_model


def checked(model):
    """The right outputs, and a function that compares any."""
    network = import_network(model, "m.onnx")
    check = Check(ModelSource("m.onnx", lambda: model), 1, print)
    check.use_example(network.inputs, None, 0, network.index_limits)
    names = [port.name for port in network.outputs]
    return interpret(network, [*check.inputs.values()]), lambda each: check.compare(each, names)


def off_by(share, dtype, output):
    numbers = dtype.from_storage(output).copy()
    numbers.flat[3] += share * np.abs(numbers).max()
    return dtype.to_storage(numbers)


def test_every_float_has_a_tolerance_and_the_docs_state_it(request):
    assert set(TOLERANCES) == {dtype for dtype in DType if dtype.is_float}
    rows = (request.config.rootpath / "docs/types.md").read_text().partition("## The check")[2]
    for dtype, tolerance in TOLERANCES.items():
        row = next(line for line in rows.splitlines() if line.startswith(f"| {dtype} "))
        assert tuple(map(float, row.split("|")[2:4])) == tolerance


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_network_with_one_wrong_element_fails(dtype):
    (output,), compare = checked(typed_cnn(dtype))
    assert not compare([output]).fails
    wrong = compare([off_by(1.5 * TOLERANCES[dtype].network, dtype, output)])
    assert wrong.fails and wrong.tolerance == TOLERANCES[dtype].network


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_kernel_with_one_wrong_element_fails(dtype):
    graph = import_network(typed_cnn(dtype), "m.onnx").nodes[-1].graph
    example = Example(graph)
    assert example.error() == 0 < tolerance_of(graph) == TOLERANCES[dtype].kernel
    example.output[...] = off_by(3 * tolerance_of(graph), dtype, example.expected)
    assert example.error() > tolerance_of(graph)


def test_each_output_is_held_to_the_types_behind_it():
    body = """h = Cast<to = 10>(x) through_half_ = Cast<to = 1>(h) v = Cast<to = 1>(w)
    plain_ = Mul(x, v) whole_ = Mul(n, n)"""
    model = typed_model(DType.FLOAT32, "T[9] x, uint64[9] n", body, w=np.float16(3))
    (half, plain, whole), compare = checked(model)
    assert whole.max() > 1 << 60
    assert not compare([off_by(5e-3, DType.FLOAT32, half), plain, whole]).fails
    assert compare([half, off_by(5e-3, DType.FLOAT32, plain), whole]).fails
    assert compare([half, plain, whole ^ np.uint64(1)]).fails


def test_a_few_pixels_may_round_the_other_way():
    pixels = np.arange(1000).astype(np.uint8)
    few, far = pixels.copy(), pixels.copy()
    few[:20] += 1
    far[0] += 2
    errors = [relative_error([each], [pixels]) for each in (few, pixels ^ 1, far)]
    assert errors[0] < TOLERANCES["float32"].network < min(errors[1:])


def test_random_inputs_suit_their_type():
    ports = [Port(name, (4000,), name) for name in ("uint8", "int16", "int64", "bfloat16")]
    pixels, audio, mask, bits = example_inputs(ports, None, 0)
    assert len(set(pixels)) == 256 and audio.min() < -3e4 and set(mask) == {0, 1}
    assert 0.9 < DType.BFLOAT16.from_storage(bits).std() < 1.1


def test_random_bytes_that_index_a_table_stay_inside_it():
    body = "i = Cast<to = 7>(x) y_ = Gather(table, i)"
    outputs, compare = checked(typed_model(DType.UINT8, "T[99] x", body, table=np.arange(10)))
    assert set(outputs[0]) == set(range(10)) and compare(outputs).error == 0

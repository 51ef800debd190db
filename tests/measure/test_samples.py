import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.source import ModelSource
from tenset.measure.check import Check
from tenset.measure.mismatch import check_outputs
from tenset.measure.network import Runner
from tenset.measure.samples import Sampler
from tenset.measure.sweep import Sweep
from tests.models_for_tests import model_of, with_constants

TEXT = model_of(
    "int64[batch, seq] ids, int64[batch, seq] mask",
    "e = Gather(table, ids) m = Cast<to=1>(mask) u = Unsqueeze(m, last) y = Mul(e, u)",
    table=(50, 4),
)
with_constants(TEXT, last=[2])


def opened(model, *shapes):
    network = import_network(model, "m", *shapes)
    check = Check(ModelSource("m", lambda: model), 1, print, network.input_values)
    names = [port.name for port in network.inputs]
    return Sampler(network, lambda x: check.takes(dict(zip(names, x, strict=True)))), check


def chosen(model, *shapes):
    return opened(model, *shapes)[0].chosen({})


def first_shapes(samples):
    return [each.shapes[0] for each in samples]


def test_text_gets_two_lengths_within_its_ranges():
    assert first_shapes(chosen(TEXT)) == [(1, 128), (1, 16)]
    assert first_shapes(chosen(TEXT, {"ids": (range(1, 3), range(20, 51))})) == [(2, 50), (1, 20)]


def test_sizes_move_to_what_guards_allow():
    def shapes(inputs, body, **weights):
        return first_shapes(chosen(model_of(inputs, body, **weights)))

    assert shapes("float[batch, length] x", "y = MatMul(x, w)", w=(300, 2)) == [(1, 300), (32, 300)]
    halved = "h = Conv<strides=[2]>(x, w) y = Add(h, p)"
    assert shapes("float[1, 1, time] x", halved, w=(1, 1, 1), p=(700,)) == [(1, 1, 1400)]
    rows = with_constants(model_of("float[n] x", "y = Reshape(x, to)"), to=[-1, 7])
    assert all(length % 7 == 0 < length for (length,) in first_shapes(chosen(rows)))


def test_raw_audio_is_long_enough_for_its_strides():
    model = model_of("float[batch, 1, n] x", "y = Conv<strides=[320]>(x, w)", w=(2, 1, 400))
    assert first_shapes(chosen(model)) == [(1, 1, 128 * 320), (1, 1, 16 * 320)]


def test_a_mask_that_is_labelled_for_one_step_follows_a_prompt_too():
    model = model_of("float[new] x, float[past_new] cache, float[n] mask", "y = Neg(x)")
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "past_new + 1"
    axes = opened(model)[0].axes
    assert axes.shapes(dict(zip(axes.leaders, (5, 7), strict=True))) == [(5,), (7,), (12,)]


def test_a_decoder_gets_a_step_and_a_prompt():
    inputs = "float[b, new, 2] x, float[b, old, 2] cache, int64[b, new] position_ids"
    step, prompt = chosen(model_of(inputs, "y = Concat<axis=1>(cache, x)"))
    assert step.shapes[:2] == [(1, 1, 2), (1, 64, 2)] and step.inputs[2].tolist() == [[64]]
    assert prompt.shapes[:2] == [(1, 48, 2), (1, 8, 2)]


def test_each_side_of_a_branch_gets_a_sample_that_its_guards_allow():
    body = """is = Equal(rate, usual)
    y = If(is) <then_branch = a () => (float[] p) { p = MatMul(x, v) },
                else_branch = b () => (float[] q) { q = MatMul(x, w) }>"""
    model = model_of("float[1, n] x, int64 rate", body, v=(512, 2), w=(256, 2))
    samples = chosen(with_constants(model, usual=16000))
    assert [(each.shapes[0][1], each.inputs[1]) for each in samples] == [(512, 16000), (256, 8000)]


def test_a_shape_that_is_an_input_gets_values_that_fit():
    (sample,) = chosen(model_of("float[2, 3, 5] x, int64[2] to", "y = Reshape(x, to)"))
    assert not sample.has_empty


def test_examples_are_spanned_and_a_lone_one_gets_a_contrast():
    sampler, _ = opened(TEXT)

    def spanning(*lengths):
        arrays = (np.ones((1, length), int) for length in lengths)
        examples = [sampler.example({"ids": x, "mask": x}) for x in arrays]
        return [shape[1] for shape in first_shapes(sampler.spanning(examples))]

    assert spanning(30, 31, 4, 33, 400, 29) == [30, 400, 4]
    assert spanning(9, 10) == [9, 128]
    with pytest.raises(TensetError, match=r"^example_input: input 'ids' has shape \[1, 3\]"):
        sampler.example({"ids": np.ones((1, 3), int), "mask": np.ones((1, 2), int)})


def swept(model, shapes, spoil=lambda inputs, outputs: outputs):
    sampler, check = opened(model, shapes)
    network = sampler.network
    sweep = Sweep(sampler, check, lambda y, _: check_outputs(check, network, y, "it"), 60)
    sweep.run(Runner(lambda x: spoil(x, interpret(network, x)), "it"), sampler.chosen({}), [])
    return sweep


def test_the_check_covers_one_primes_ends_empty_tensors_and_broadcasts():
    checked = swept(TEXT, {"ids": (range(9), range(1, 301))}).checked
    wanted = {"ids=1,1", "ids=3,11", "ids=0,1", "ids=8,300", "ids=0,7", "ids=2,7 mask=1,7"}
    assert wanted <= set(checked)


def test_a_fault_at_one_untuned_size_is_found():
    def wrong_at_the_end(inputs, outputs):
        return [outputs[0] + (inputs[0].shape[1] == 300)]

    def refuses_one(inputs, outputs):
        if inputs[0].shape[1] == 1:
            raise TensetError("too short")
        return outputs

    shapes = {"ids": (1, range(1, 301))}
    with pytest.raises(TensetError, match="it at ids=1,300 differs"):
        swept(TEXT, shapes, wrong_at_the_end)
    with pytest.raises(TensetError, match=r"reference takes ids=1,1, .* not \(too short\)"):
        swept(TEXT, shapes, refuses_one)


def test_a_branch_that_gives_an_empty_output_keeps_its_sample():
    body = """y = If(flag) <then_branch = a () => (float[] p) { p = Slice(x, zero, zero) },
                            else_branch = b () => (float[] q) { q = Neg(x) }>"""
    samples = chosen(with_constants(model_of("float[3] x, bool flag", body), zero=[0]))
    assert [bool(each.inputs[1]) for each in samples] == [True, False]


def test_an_empty_size_that_ends_onnx_runtimes_process_is_skipped():
    body = "y = GRU<hidden_size=2>(x, w, r)"
    model = model_of("float[2, batch, 3] x", body, w=(1, 6, 3), r=(1, 6, 2))
    assert {"x=2,1,3", "x=2,3,3"} <= set(swept(model, {"x": (2, range(4), 3)}).checked)


def test_a_guard_that_is_known_to_be_stricter_is_reported_and_stops_nothing():
    inputs = "float[batch, 2] x, float[batch, 2] z"
    body = """a = Add(x, z) s = Shape<end=1>(x) to = Concat<axis=0>(s, rest) y = Reshape(a, to)"""
    sweep = swept(with_constants(model_of(inputs, body), rest=[-1, 2]), {})
    assert sweep.refused == ["x=1,2 z=2,2"] and "x=3,2" in sweep.checked

import ctypes
import json
import os
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi

import tenset
from tenset.frontend.interpret import Interpreter, interpret
from tenset.runtime.library import manifest_of
from tenset.runtime.manifest import format_manifest, parse_manifest
from tenset.runtime.ports import Port
from tests.runtime.open_networks import assert_same, exported, network_of, reference_of

# Each kind of action, and each way in which a result can reach an output. The branch may hand each
# of its outputs what was written for the other, and the loop's carried values change places.
MIXED = """
mixed (float[n, m] x, float[rows, 3] z, int64 turns, int64 rate)
    => (float[n, 3] product, int64[2, found] places, float[n, m] same, float[2] fixed,
        float[n, 3] twin, float[n, m] first, float[n, m] second, float[n, m] carried,
        float[made, n, m] stack, float[n, m] noise, float[n, m] seeded)
    <float[2] table = {1, 2}, int64 two = {2}, int64 six = {6}, bool yes = {1}> {
  turned = Transpose(x)
  inner = MatMul(turned, z)
  product = MatMul(x, inner)
  places = NonZero(x)
  same = Identity(x)
  fixed = Identity(table)
  twin = Identity(product)
  scale = Cast<to = 1>(rate)
  a = Mul(x, scale)
  b = Neg(x)
  is_few = Less(turns, two)
  first, second = If(is_few) <
    then_branch = t () => (float[n, m] p, float[n, m] q) { p = Identity(a)  q = Identity(b) },
    else_branch = e () => (float[n, m] p, float[n, m] q) { p = Identity(b)  q = Identity(a) }>
  carried, unused, stack = Loop(turns, yes, a, x) <
    body = turn (int64 i, bool going, float[n, m] u, float[n, m] v)
        => (bool goes_on, float[n, m] next_u, float[n, m] next_v, float[n, m] item) {
      goes_on = Less(i, six)
      next_u = Add(u, v)
      next_v = Identity(u)
      item = Identity(v)
    }>
  noise = RandomUniformLike(x)
  seeded = RandomUniformLike<seed = 5.0>(x)
}
"""
RANDOM = slice(9, None)


@pytest.fixture(scope="module")
def network():
    shapes = {"x": [range(1 << 30), range(513)]}
    return network_of(MIXED, input_shapes=shapes, input_values={"rate": 3})


@pytest.fixture(scope="module")
def path(network, tmp_path_factory):
    return exported(network, tmp_path_factory.mktemp("mixed"))


@pytest.fixture
def model(path):
    return tenset.load(path, threads=2, seed=0)


def inputs_of(n=3, m=5, turns=3, seed=0):
    rng = np.random.default_rng(seed)
    x, z = (rng.integers(-1, 2, shape).astype("float32") for shape in ((n, m), (n, 3)))
    return x, z, np.array(turns)


def arrays_like(arrays):
    return [np.empty_like(each) for each in arrays]


@pytest.mark.parametrize(
    "sizes", [(3, 5, 3), (1, 1, 1), (7, 512, 99), (0, 4, 2), (2, 0, 2), (2, 3, 0), (401, 499, 4)]
)
def test_it_gives_what_the_interpreter_and_onnx_runtime_do(network, model, sizes):
    inputs = inputs_of(*sizes)
    shapes, expected = model.output_shapes(*inputs), interpret(network, inputs, seed=0)
    assert_same(outputs := model(*inputs), expected)
    assert shapes == [each.shape for each in outputs]
    assert_same(model(*inputs, out=arrays_like(outputs))[:9], expected[:9])
    if sizes[2]:  # or else ONNX Runtime does not know the stack's shape
        assert_same(outputs[:9], reference_of(MIXED)(*inputs, 3)[:9])


def test_outputs_that_grow_and_shrink_with_the_data_stay_right_and_separate(network, model):
    x, z, _ = inputs_of()
    cases = [(x * keep, z, np.array(turns)) for keep, turns in ((0, 1), (1, 5), (x > 0, 2), (0, 0))]
    for inputs, outputs in [(each, model(*each)) for each in cases * 2]:
        assert_same(outputs[:9], interpret(network, inputs)[:9])
        assert all(each.flags.writeable and each.flags.c_contiguous for each in outputs)
        assert not np.shares_memory(outputs[0], outputs[4])


def test_it_shows_open_dimensions_by_name_and_their_ranges(model):
    assert model.inputs == (
        Port("x", ("n", "m"), "float32"),
        Port("z", ("n", 3), "float32"),
        Port("turns", (), "int64"),
    )
    assert [port.shape for port in model.outputs[:2]] == [("n", 3), (2, "found")]
    assert model.ranges["x"] == ((0, (1 << 30) - 1), (0, 512))


def test_the_sample_of_format_2_still_reads(path):
    text = Path(__file__).with_name("manifest_v2.json").read_bytes()
    (manifest,) = parse_manifest(text)
    assert json.loads(format_manifest(manifest)) == json.loads(text)
    assert (manifest.inputs, manifest.ranges) == (
        manifest_of(path).inputs,
        manifest_of(path).ranges,
    )


X, Z, TURNS = inputs_of()


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        (
            inputs_of(m=600),
            {},
            r"^input 'x' has 600 on axis 1, and the library was built for 0\.\.512",
        ),
        ((X, Z[:2], TURNS), {}, r"input 'z' has shape \[2, 3\], which does not fit .*MatMul"),
        ((X, X, TURNS), {}, "input 'z' has 5 on axis 1, and the library was built for 3"),
        ((X[0], Z, TURNS), {}, r"input 'x' has shape \(5,\)"),
        ((X, Z, 1.5), {}, "input 'turns' has type float64"),
        ((X, Z, TURNS), {"rate": 4}, "input 'rate' was fixed at 3"),
        ((X, Z, TURNS), {"out": X}, "out has 1 of 11 arrays"),
    ],
)
def test_a_bad_call_is_named_and_the_next_one_works(network, model, inputs, named, message):
    with pytest.raises(tenset.TensetError, match=message):
        model(*inputs, **named)
    assert_same(model({"x": X, "z": Z, "turns": 3, "rate": 3}), interpret(network, inputs_of()))


@pytest.mark.parametrize(
    ("at", "array", "message"),
    [
        (0, np.empty((4, 3), "float32"), r"'product' has shape \[3, 3\] for these inputs"),
        (1, np.empty((2, 1), "int64"), r"'places' has shape \[2, \d+\] for these inputs"),
        (0, np.empty(9, "float32"), r"'product' has shape \(9,\)"),
        (0, np.empty((3, 3)), "'product' has type float64"),
        (0, np.empty((3, 6), "float32")[:, ::2], "'product' is not contiguous"),
        (0, np.frombuffer(bytes(36), "float32").reshape(3, 3), "'product' is read-only"),
        (0, None, "'product' is a NoneType"),
        (0, Z, "'product' shares memory with input 'z'"),
        (4, 0, "'twin' shares memory with output 'product'"),
    ],
)
def test_a_wrong_array_for_an_output_is_refused(model, at, array, message):
    out = model(X, Z, TURNS)
    out[at] = out[array] if isinstance(array, int) else array
    with pytest.raises(tenset.TensetError, match=message):
        model(X, Z, TURNS, out=out)


def test_random_numbers_follow_the_seed_and_change_with_each_run(path, model):
    runs = [model(X, Z, TURNS)[RANDOM] for _ in range(2)]
    assert not any(map(np.array_equal, *runs))
    again, unseeded = tenset.load(path, seed=0), tenset.load(path)
    assert_same(again(X, Z, TURNS)[RANDOM], runs[0])
    assert_same(pickle.loads(pickle.dumps(again))(X, Z, TURNS)[RANDOM], runs[1])
    assert [*map(np.array_equal, unseeded(X, Z, TURNS)[RANDOM], runs[0])] == [False, True]


def test_a_forked_child_runs_it_with_other_random_numbers(path):
    model, (reader, writer) = tenset.load(path, threads=2), os.pipe()
    model(X, Z, TURNS)
    if not (child := os.fork()):
        try:
            os.write(writer, np.stack(model(X, Z, TURNS)[RANDOM]).tobytes())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        theirs = np.frombuffer(pipe.read(), "float32").reshape(2, *X.shape)
    os.waitpid(child, 0)
    assert [*map(np.array_equal, model(X, Z, TURNS)[RANDOM], theirs)] == [False, True]


def test_calls_at_other_sizes_in_several_threads_do_not_mix(network, model):
    def check(caller):
        inputs = inputs_of(3, 4 + caller // 2, caller, seed=caller)
        expected = interpret(network, inputs)[:9]
        return all(all(map(np.array_equal, model(*inputs), expected)) for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(4)))


def test_calls_at_known_sizes_and_failed_ones_take_no_more_memory(model):
    inputs = inputs_of(200, 500, 9)
    out, wrong = model(*inputs), model(*inputs[:2], 2)

    def resident_bytes_after(turns):
        for _ in range(turns):
            model(*inputs, out=out)
            model(*inputs[:2], 2)
            model(*inputs)
            with pytest.raises(tenset.TensetError):
                model(*inputs, out=wrong)
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    before = resident_bytes_after(3)
    assert resident_bytes_after(15) - before < 12 << 20  # each turn's outputs have 20 MB


def test_the_profile_adds_up_turns_and_has_0_for_calls_not_made(network, model):
    for turns in (7, 0):
        visits = {id(visit.node) for visit in Interpreter(network, inputs_of(turns=turns))}
        names, seconds = zip(*model.profile(X, Z, turns), strict=True)
        made = [id(node) in visits for node in network.nodes]
        assert [each > 0 for each in seconds] == [*made, True]
        assert names[-1] == "nonzero"
        assert all(made) == bool(turns)


def test_a_trace_is_in_step_with_the_interpreter_and_may_end_the_run(network, model):
    visits = iter(run := Interpreter(network, inputs_of(), seed=7))

    def compare(address, nbytes):
        expected = next(visits).result
        ours = np.frombuffer(ctypes.string_at(address, nbytes), expected.dtype)
        assert_same([ours], [expected.ravel()])

    outputs = model._trace(inputs_of(), compare, seed=7)
    assert next(visits, None) is None
    assert_same(outputs, run.outputs)
    with pytest.raises(ZeroDivisionError):
        model._trace(inputs_of(), lambda *_: 1 / 0)


def test_tvm_callers_learn_the_shapes_and_run_it_at_any_size(network, path):
    module = tvm_ffi.load_module(str(path))
    for inputs in (inputs_of(), inputs_of(1, 7, 0)):
        expected = interpret(network, inputs)
        dimensions = np.empty(sum(each.ndim for each in expected), "int64")
        module["output_shapes"](*inputs, dimensions)
        assert dimensions.tolist() == [size for each in expected for size in each.shape]
        module["main"](*inputs, *(outputs := arrays_like(expected)))
        assert_same(outputs[:9], expected[:9])
    with pytest.raises(RuntimeError, match=r"output 'product' has shape \[3, 3\]"):
        module["main"](X, Z, TURNS, *outputs)


def test_the_plain_entry_point_takes_the_dimensions_after_the_ports(network, model):
    expected = interpret(network, inputs_of(), seed=0)
    arrays = [X, Z, TURNS, *arrays_like(expected)]
    arrays.append(np.array([size for each in arrays for size in each.shape]))
    ports = (ctypes.c_void_p * len(arrays))(*(each.ctypes.data for each in arrays))
    run = model._code.functions.tenset_run
    run.restype = ctypes.c_char_p
    assert run(ports, 1, None) is None
    assert_same(arrays[3:-1], expected)

"""model.h's functions. tests/backend/test_header.py calls them from C."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int64, c_void_p

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tenset
from benchmarks.deployed.c_api import CallError, Context, Status, Tensor
from tenset.backend.export import export
from tests.runtime import toy
from tests.runtime.open_networks import DECODER, assert_same, exported, network_of, reference_of
from tests.runtime.test_state import FIRST, KEY, LATER, TIES, assert_runs_agree, by_hand, tokens
from tests.runtime.toy import IDS, X

# `wide` is an activation of n * n elements, and `found` has a shape that depends on the data.
SIZES = """
sizes (float[n] x) => (float[n] sums, int64[1, count] found) <int64[1] axis = {1}> {
  column = Unsqueeze(x, axis)
  wide = Mul(column, x)
  sorted = CumSum(wide, axis)
  sums = ReduceSum<keepdims = 0>(sorted, axis)
  found = NonZero(x)
}
"""
TURNS = """
turns (int64 count, float[n] x) => (float[n] y, float[n] noise) {
  y = Loop(count, , x) <body = body (int64 i, bool go, float[n] a) => (bool on, float[n] b) {
    on = Identity(go)
    b = Sin(a)
  }>
  noise = RandomUniformLike(x)
}
"""
FOR_EVER, ONES = np.array(2**31 - 1), np.ones(64, "float32")


def library_of(text):
    return pytest.fixture(scope="module")(
        lambda tmp_path_factory: exported(network_of(text), tmp_path_factory.mktemp("c"))
    )


decoder, sizes, turns = map(library_of, (DECODER, SIZES, TURNS))


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    export(toy.executable(), path := tmp_path_factory.mktemp("c") / "model.so")
    return path


def test_it_lists_ports_with_their_types_names_and_ranges(decoder):
    with Context(decoder) as context:
        count, port_of = context.function("input_count")(), context.function("input")
        model = tenset.load(decoder)
        assert (count, context.function("output_count")()) == (5, 4)
        for number, expected in enumerate(model.inputs):
            port = port_of(number).contents
            axes = range(port.rank)
            shape = tuple(port.axis_names[x].decode() or port.shape[x] for x in axes)
            assert (port.name.decode(), shape, port.type_name.decode()) == expected
            assert port.type == Tensor.of(np.zeros((), expected.dtype)).type
            assert port.element_bytes == expected.storage.itemsize
            assert tuple((port.least[x], port.most[x]) for x in axes) == model.ranges[expected.name]
        assert context.function("output")(0).contents.shape[:2] == [-1, 2]
        assert not any([port_of(-1), port_of(count), context.function("output")(4)])


def spoilt(**fields):
    tensor = Tensor.of(X)
    for name, value in fields.items():
        setattr(tensor, name, value)
    return tensor


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "got 1 inputs and room for 1 outputs; pass 2 and 1"),
        ([spoilt(type=7)], r"input 'x' has type 7; expected input 'x' float32\[4, 8\]"),
        ([spoilt(rank=10**9)], "has rank 1000000000"),
        ([spoilt(shape=None)], "has no shape"),
        ([spoilt(shape=(c_int64 * 2)(4, -8))], "has -8 on axis 1"),
        ([spoilt(data=None)], "has no data"),
        ([spoilt(data=X.ctypes.data + 1)], "is not aligned"),
    ],
)
def test_a_bad_call_is_named_and_the_next_one_works(fixed, tensors, message):
    with Context(fixed) as context:
        with pytest.raises(CallError, match=f"BAD_INPUT: .*{message}"):
            context.run_tensors([Tensor.of(IDS), *tensors])
        with pytest.raises(CallError, match=f"BAD_INPUT: {toy.OUT_OF_RANGE}"):
            context.run(IDS + 10, X)
        np.testing.assert_allclose(*context.run(IDS, X), toy.expected(), rtol=1e-6)
        assert context.function("last_error")(context.handle) == b""


def test_null_is_an_error_everywhere(fixed):
    with pytest.raises(CallError, match="BAD_INPUT: ask for 1 to 1024 threads"):
        Context(fixed, -1)
    with Context(fixed) as context:
        function = context.function
        assert function("new_context")(1, None) == Status.BAD_INPUT
        for name in "run tie set_state get_state".split():
            for handle in (None, context.handle):
                assert function(name)(handle, None, None, None, None) == Status.BAD_INPUT
        for name in "set_seed limit_memory release_memory tie_cache reset_state".split():
            assert function(name)(None, None) == Status.BAD_INPUT
        assert function("last_error")(None).startswith(b"the context is NULL")
        assert function("cancel_run")(None) == function("memory_bytes")(None) == 0
        function("free_context")(c_void_p())


def test_sizes_too_large_to_count_are_refused(sizes):
    with Context(sizes) as context:
        for size in (2**31 - 1, 2**31, 2**62, 2**63 - 1):
            tensor = Tensor(1, 1, (c_int64 * 1)(size), ONES.ctypes.data)
            with pytest.raises(CallError, match="BAD_INPUT"):
                context.run_tensors([tensor])


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 200), st.sampled_from([0, 3000, 50_000, 200_000]))))
def test_a_run_is_right_or_over_its_limit_whatever_came_before(sizes, runs):
    model = tenset.load(sizes)
    with Context(sizes) as context:
        for length, limit in runs:
            x, outcomes = np.arange(length, dtype="float32") % 3, []
            with Context(sizes) as fresh:
                for each in (context, fresh):
                    each.call("limit_memory", limit)
                    try:
                        assert_same(each.run(x), model(x))
                        outcomes.append(Status.OK)
                    except CallError as error:
                        outcomes.append(error.status)
                        assert f"limit of {limit} bytes" in str(error)
                    assert each.memory_bytes <= (limit or np.inf)
            assert outcomes[0] <= outcomes[1] and set(outcomes) <= {Status.OK, Status.NO_MEMORY}
            if not limit or 16 * length**2 + 1000 < limit or 4 * length**2 > limit:
                assert (outcomes[1] == Status.OK) == (4 * length**2 <= (limit or np.inf))


def test_a_fixed_network_keeps_to_a_limit_too(fixed):
    with Context(fixed) as context:
        context.run(IDS, X)
        assert context.memory_bytes == 192 + X.nbytes
        context.call("limit_memory", 192 + X.nbytes - 1)
        with pytest.raises(CallError, match="NO_MEMORY"):
            context.run(IDS, X)
        context.call("limit_memory", 192 + X.nbytes)
        np.testing.assert_allclose(*context.run(IDS, X), toy.expected(), rtol=1e-6)


def test_the_arena_goes_back_to_the_system(sizes):
    with Context(sizes) as context:
        expected = context.run(x := np.ones(3000, "float32"))
        held, resident = context.memory_bytes, psutil.Process().memory_info().rss
        context.call("release_memory")
        assert held > 4 * 3000**2 and context.memory_bytes == 0
        assert resident - psutil.Process().memory_info().rss > 0.9 * held
        assert_same(context.run(x), expected)


def test_an_output_may_be_the_next_input_also_after_a_failure(fixed):
    with Context(fixed) as context:
        (y,) = context.run_tensors([Tensor.of(IDS), Tensor.of(X)])
        with pytest.raises(CallError):
            context.run_tensors([Tensor.of(bad := IDS + 10), y])
        del bad
        (again,) = context.run_tensors([Tensor.of(IDS), y])
        assert again.data != y.data
        np.testing.assert_allclose(again.copy(), toy.expected(x=toy.expected()), rtol=1e-4)


def test_a_state_gives_what_passing_its_values_by_hand_does(decoder):
    reference = reference_of(DECODER)
    with Context(decoder) as context:
        context.call("tie_cache")
        context.call("tie", "next_total", "total")

        def step(ids, is_cached):
            y, *tied = context.run(ids, None, None, None, is_cached)
            assert tied == [None] * 3
            return y

        for batch in (3, 1):
            steps, results = tokens(batch, batch), []
            with pytest.raises(CallError):  # in another batch size, which must not stick
                step(np.full((7, 1), 9), FIRST)
            for at, ids in enumerate(steps):
                results.append(step(ids, LATER if at else FIRST))
                with pytest.raises(CallError, match="BAD_INPUT"):
                    step(ids + 4, LATER)
                if at == 20:
                    context.call("release_memory")
                    context.call("set_state", KEY, byref(Tensor.of(_ := context.state(KEY))))
            values = [context.state(name) for name in TIES.values()]
            assert_runs_agree((results, values), by_hand(reference, steps))
            context.call("reset_state")
            with pytest.raises(CallError, match="has no value yet"):
                context.state(KEY)


def test_a_fixed_network_has_a_state_too(fixed):
    with Context(fixed) as context:
        for words, message in {
            ("tie_cache",): "no output 'present...'",
            ("tie", "y", "z"): "there is no input 'z'",
            ("tie", "y", "ids"): "cannot become input 'ids'",
            ("get_state", "x", None): "'x' is not a tied input",
        }.items():
            with pytest.raises(CallError, match=message):
                context.call(*words)
        context.call("tie", "y", "x")
        expected = np.zeros_like(X)
        for _ in range(2):
            assert context.run(IDS, None) == [None]
            expected = toy.expected(x=expected)
            np.testing.assert_allclose(context.state("x"), expected, rtol=1e-4)


def test_a_seed_gives_the_numbers_that_python_gets(turns):
    model = tenset.load(turns, seed=5)
    with Context(turns) as context:
        context.call("set_seed", 5)
        for _ in range(2):
            assert_same(context.run(np.array(3), ONES), model(np.array(3), ONES))


def wait_until_busy(context):
    while context.function("reset_state")(context.handle) != Status.BUSY:
        time.sleep(0.001)


def run_for_ever(context):
    while True:
        try:
            context.run(FOR_EVER, ONES)
        except CallError as error:
            if error.status != Status.BUSY:
                return error.status


def test_a_run_is_cancelled_in_a_loop_and_in_line_and_the_next_one_works(turns):
    """There are more callers than CPUs, so the last cannot have begun."""
    contexts = [Context(turns) for _ in range(psutil.cpu_count() + 1)]
    assert not contexts[0].cancel()
    with ThreadPoolExecutor(len(contexts)) as threads:
        futures = []
        for context in contexts:
            futures.append(threads.submit(run_for_ever, context))
            wait_until_busy(context)
            time.sleep(0.02)
        for context, future in zip(contexts[::-1], futures[::-1], strict=True):
            assert not future.done()
            while not context.cancel():
                time.sleep(0.001)
            assert future.result(30) == Status.CANCELLED
    for context in contexts:
        with context:
            np.testing.assert_allclose(context.run(np.array(1), ONES)[0], np.sin(ONES), 1e-6)


def test_a_cancel_that_races_a_step_leaves_the_state_before_or_after_it(decoder):
    steps, is_over = tokens(0, steps=300), threading.Event()
    with Context(decoder) as context, ThreadPoolExecutor(1) as thread:
        for pair in TIES.items():
            context.call("tie", *pair)

        def keep_cancelling():
            while not is_over.wait(1e-5):
                context.cancel()

        def step(at):
            while True:
                try:
                    return context.run(steps[at], None, None, None, LATER if at else FIRST)[0]
                except CallError as error:
                    assert error.status == Status.CANCELLED

        thread.submit(keep_cancelling)
        try:
            results = [*map(step, range(len(steps)))]
        finally:
            is_over.set()
    assert_same(results, by_hand(tenset.load(decoder), steps)[0])

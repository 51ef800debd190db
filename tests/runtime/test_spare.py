"""Large outputs use the memory of dropped ones again, and never that of one in use."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tenset
from tenset.runtime.spare import LEAST_BYTES
from tests.runtime.open_networks import exported, network_of

FILLED = """
filled (float[1] x, int64[1] count) => (float[n] y) { y = Expand(x, count) }
"""
LARGE = LEAST_BYTES // 4


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return exported(network_of(FILLED), tmp_path_factory.mktemp("filled"))


@pytest.fixture
def filled(path):
    model = tenset.load(path, threads=1)
    model(np.zeros(1, "float32"), np.array([LARGE]))  # the later calls guess this shape
    return lambda value, count=LARGE: model(np.array([value], "float32"), np.array([count]))


def test_a_dropped_output_is_used_again_and_a_view_keeps_its_own(filled):
    first = filled(1)
    address, view = first.ctypes.data, first[5:]
    del first
    second = filled(2)
    assert (view == 1).all() and (second == 2).all()
    del view
    tracemalloc.start()
    third, (_, allocated) = filled(3), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert third.ctypes.data == address and allocated < LEAST_BYTES / 10
    assert (second == 2).all() and (pickle.loads(pickle.dumps(third)) == 3).all()


def test_a_large_output_may_turn_out_smaller_or_larger_than_it_last_was(filled):
    counts = LARGE + 9, LARGE + 1, 3, LARGE, LARGE, 0
    outputs = [filled(number, count) for number, count in enumerate(counts)]
    for number, (output, count) in enumerate(zip(outputs, counts, strict=True)):
        np.testing.assert_array_equal(output, np.full(count, number, "float32"), strict=True)
        assert output.flags.writeable and output.flags.c_contiguous
    assert outputs[2].base is None


def test_callers_that_overlap_get_memory_of_their_own(filled):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda number: (filled(number) == number).all(), range(24)))


@pytest.mark.parametrize("count", [LARGE, 0])
def test_one_block_is_kept_and_only_until_a_call_that_does_not_need_it(filled, count):
    tracemalloc.start()
    outputs = [filled(1, 3 * LARGE) for _ in range(4)]
    del outputs
    kept, _ = tracemalloc.get_traced_memory()
    filled(1, count)  # the shape follows from a value, so only the next call knows it
    smaller = filled(2, count)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (round(kept / LEAST_BYTES), round(held / LEAST_BYTES)) == (3, count // LARGE)
    assert smaller.shape == (count,)

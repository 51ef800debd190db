import itertools

import numpy as np
import pytest
import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

from tenset.learning.features.lists import STORE_WIDTH
from tenset.tuning.metaschedule.context import LightContext
from tenset.tuning.metaschedule.per_store import programs_of

TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 1})


def sum_of_windows(names):
    """Each input is read as often, and so they tie, but over a window of another size."""
    inputs = [te.placeholder((2 * k + 2, 64), name=name) for k, name in enumerate(names)]
    total = te.compute(
        (64, 64), lambda i, j: sum(each[i % each.shape[0], j] for each in inputs), name="total"
    )
    module = tvm.IRModule({"main": te.create_prim_func([*inputs, total])})
    return LightContext(module, TARGET), [ms.MeasureCandidate(tvm.s_tir.Schedule(module), [])]


@pytest.mark.parametrize("inputs", [2, 7], ids=["all buffers kept", "some left out"])
def test_a_program_has_one_row_whatever_its_buffers_are_called(inputs):
    names = "abcdefg"[:inputs]
    rows = [
        programs_of(*sum_of_windows(each)).features.tobytes()
        for each in (names, names[::-1], *itertools.repeat("x" * inputs, 8))
    ]
    assert len(set(rows)) == 1


def test_a_row_is_tvms_own_where_no_buffers_tie():
    a, b, k = te.placeholder((32, 64)), te.placeholder((64, 8)), te.reduce_axis((0, 64))
    c = te.compute((32, 8), lambda i, j: te.sum(a[i, k] * b[k, j], k))
    module = tvm.IRModule({"main": te.create_prim_func([a, b, c])})
    program = LightContext(module, TARGET), [ms.MeasureCandidate(tvm.s_tir.Schedule(module), [])]
    (stock,) = ms.feature_extractor.PerStoreFeature().extract_from(*program)
    row = programs_of(*program).features[0]
    np.testing.assert_array_equal(row[:STORE_WIDTH], stock.numpy()[0].astype(np.float16))
    assert not row[STORE_WIDTH:].any()

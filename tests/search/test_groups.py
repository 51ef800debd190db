"""Grouped convolutions whose vectors span several groups."""

import numpy as np
import pytest

from tenset.program.evaluate import evaluate
from tenset.program.machine import machine_of
from tenset.program.nest import loop_nest
from tenset.program.target import parse_target
from tenset.search.space import Space
from tests.backend.running import error_of, run
from tests.models_for_tests import main_task

AVX2, AVX512, NEON = (
    machine_of(parse_target(f"llvm {text}"), 2)
    for text in ("-mcpu=core-avx2", "-mcpu=skylake-avx512", "-mtriple=aarch64-linux-gnu")
)


def grouped(groups, depth, filters, image=(5, 9), window=3, attributes=""):
    """`depth` and `filters` are one group's."""
    rank = len(image)
    return main_task(
        f"float{[1, groups * depth, *image]} x",
        f"y = Conv<group={groups}, pads={[window // 2] * 2 * rank}{attributes}>(x, w)",
        w=(groups * filters, depth, *[window] * rank),
    )


CASES = {
    "fours": (AVX512, lambda: grouped(9, 4, 4)),
    "eights, strided": (AVX512, lambda: grouped(5, 8, 8, attributes=", strides=[2, 2]")),
    "threes, dilated": (AVX2, lambda: grouped(15, 3, 3, attributes=", dilations=[2, 2]")),
    "twelves of five, 1-D": (AVX512, lambda: grouped(7, 5, 12, (23,), 5)),
    "twos of seven, 1x1": (AVX2, lambda: grouped(13, 7, 2, window=1)),
    "twos of one": (NEON, lambda: grouped(7, 1, 2)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_presumed_tile_fills_its_vectors_and_is_right(case):
    machine, build = CASES[case]
    task = build()
    space = Space(task, machine, 0)
    presumed = space.presumed()[0]
    assert presumed.program == Space(task, machine, 1).presumed()[0].program
    nest = loop_nest(*task.paired(presumed.program))
    (sums,) = (each for each in nest.statements if each.stage.reduce_axes)
    assert sums.shape[-1] % machine.lanes == 0
    for candidate in (presumed, space.sample({"sketch": presumed.choices["sketch"]})):
        assert error_of(task, candidate.program) < 1e-5


@pytest.mark.parametrize("width", [4, 8])
def test_a_nan_or_an_infinity_stays_in_its_group(width):
    task = grouped(32 // width, width, width)
    data, weights = (np.ones(stage.shape, np.float32) for stage in task.graph.inputs)
    data.reshape(32, -1)[[1, 30], [7, 31]] = np.nan, np.inf
    output = run(task, Space(task, AVX512, 0).presumed()[0].program, [data, weights])
    np.testing.assert_array_equal(output, evaluate(task.graph, [data, weights]))
    assert np.isfinite(output[..., width:-width]).all() and np.isnan(output).any()


def test_the_search_may_still_keep_a_tile_in_one_group():
    assert {rule for _, rule in Space(grouped(8, 4, 4), AVX512, 0).kinds} == {"chain", "groups"}


def test_groups_of_several_whole_vectors_need_no_shuffle():
    task = grouped(2, 16, 16)
    assert Space(task, AVX512, 0).presumed() and not Space(task, AVX2, 0).presumed()

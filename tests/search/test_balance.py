"""Choosing for more cores than the shipped model has met."""

import math

import pytest

from tenset.learning.models.table import load_model, shipped_model_path
from tenset.program.machine import machine_of
from tenset.program.nest import loop_nest
from tenset.program.target import parse_target
from tenset.search.balance import Balance
from tenset.search.sketch import busy_share
from tenset.search.space import Space
from tenset.tuning.task_search import TaskSearch
from tests.models_for_tests import main_task

TARGET = parse_target("llvm -mcpu=skylake-avx512")


def efficiency(task, cores, **choices):
    machine = machine_of(TARGET, cores)
    given = {"sketch": ("direct", "chain"), "row_block": 1, "column_block": 1, "parallel": True}
    given |= {"columns_first": False, "by_columns": False, **choices}
    candidate = Space(task, machine, 0).sample(given)
    assert all(candidate.choices[name] == choices[name] for name in choices)
    return Balance(task.graph, machine).efficiency(candidate.program.steps)


def test_one_job_too_many_halves_the_speed():
    task = main_task("float[114,1024] x", "y = MatMul(x, w)", w=(1024, 64))  # 19 tiles
    ratio = efficiency(task, 18, tile=(6, 64)) / efficiency(task, 19, tile=(6, 64))
    assert 0.5 < ratio < 0.7


@pytest.mark.parametrize(("rows", "columns"), [(48, 1152), (2304, 1152)])
def test_cores_share_out_the_larger_operand(rows, columns):
    task = main_task(f"float[{rows},256] x", "y = MatMul(x, w)", w=(256, columns))
    by_rows, by_columns = (
        efficiency(task, 18, tile=(6, 64), columns_first=each) for each in (False, True)
    )
    assert (by_columns > by_rows) == (columns > rows)


@pytest.mark.parametrize("cores", [18, 64])
def test_the_favourite_for_a_small_image_keeps_many_cores_busy(cores):
    task = main_task("float[1,256,7,7] x", "y = Conv<pads=[1,1,1,1]>(x, w)", w=(256, 256, 3, 3))
    search = TaskSearch(0, task, machine_of(TARGET, cores), load_model(shipped_model_path()), 0)
    roots = loop_nest(*task.paired(search.favourites(1)[0])).inside(None)
    jobs = max(math.prod(x.extent for x in root.loops if x.is_shared) for root in roots)
    assert busy_share(jobs, cores) > 0.85

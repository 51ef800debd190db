"""Choosing for more cores than the shipped model has met."""

import math

import pytest

from tenset.backend.prefetch import prefetches
from tenset.backend.storage import plan_buffers
from tenset.learning.features.estimate.kernel import estimate_of
from tenset.learning.models.table import load_model, shipped_model_path
from tenset.program.machine import machine_of
from tenset.program.nest import loop_nest
from tenset.program.target import parse_target
from tenset.search.sketch import busy_share
from tenset.search.space import Space
from tenset.tuning.task_search import TaskSearch
from tests.backend.running import error_of
from tests.models_for_tests import main_task

TARGET = parse_target("llvm -mcpu=skylake-avx512")


def speed(task, cores, **choices):
    machine = machine_of(TARGET, cores)
    given = {"sketch": ("direct", "chain"), "row_block": 1, "column_block": 1, "parallel": True}
    given |= {"columns_first": False, "by_columns": False, "unroll": (0, 2), "prefetch": True}
    candidate = Space(task, machine, 0).sample(given | choices)
    assert all(candidate.choices[name] == choices[name] for name in choices)
    return 1 / estimate_of(*task.paired(candidate.program), machine, 0).seconds


def test_one_job_too_many_halves_the_speed():
    task = main_task("float[114,1024] x, float[1024,64] z", "y = MatMul(x, z)")  # 19 tiles
    ratio = speed(task, 18, tile=(6, 64)) / speed(task, 19, tile=(6, 64))
    assert 0.5 < ratio < 0.7


def test_cores_share_out_large_weights_rather_than_each_read_them_all():
    task = main_task("float[108,256] x", "y = MatMul(x, w)", w=(256, 1152))
    by_rows, by_columns = (speed(task, 18, tile=(6, 64), columns_first=x) for x in (False, True))
    assert by_columns > 2 * by_rows


def test_a_tall_tile_hides_the_wait_for_its_first_weights():
    task = main_task("float[54,2048] x", "y = MatMul(x, w)", w=(2048, 1152))  # both are even
    wide, tall = (speed(task, 18, tile=x, columns_first=True) for x in ((6, 64), (9, 32)))
    assert tall > 1.03 * wide


def test_on_many_cores_a_product_also_prefetches_the_panel_in_use():
    task = main_task("float[12,256] x", "y = MatMul(x, w)", w=(256, 128))
    given = {"sketch": ("direct", "chain"), "tile": (6, 32), "unroll": (0, 1), "prefetch": True}
    given |= {"row_block": 2, "column_block": 1, "columns_first": True, "by_columns": True}
    counts = []
    for cores in (2, 18):
        program = Space(task, machine_of(TARGET, cores), 0).sample(given).program
        nest = loop_nest(*task.paired(program))
        (sums,) = (each for each in nest.statements if each.stage.reduce_axes)
        counts.append(len(prefetches(sums, sums.loops[0], plan_buffers(nest), int)))
    assert counts == [1, 3] and error_of(task, program) < 1e-5


@pytest.mark.parametrize("cores", [18, 64])
def test_the_favourite_for_a_small_image_keeps_many_cores_busy(cores):
    task = main_task("float[1,256,7,7] x", "y = Conv<pads=[1,1,1,1]>(x, w)", w=(256, 256, 3, 3))
    search = TaskSearch(0, task, machine_of(TARGET, cores), load_model(shipped_model_path()), 0)
    roots = loop_nest(*task.paired(search.favourites(1)[0])).inside(None)
    jobs = max(math.prod(x.extent for x in root.loops if x.is_shared) for root in roots)
    assert busy_share(jobs, cores) > 0.85


@pytest.mark.parametrize("cores", [18, 64])
def test_a_search_for_many_cores_does_not_spend_its_trials_on_narrow_tiles(cores):
    """They give the most even jobs, but load once for each multiply-add."""
    task = main_task("float[196,1024] x", "y = MatMul(x, w)", w=(1024, 512))
    search = TaskSearch(0, task, machine_of(TARGET, cores), load_model(shipped_model_path()), 0)
    tiles = [each.choices["tile"] for each in search.propose(6, rescore=False)]
    assert len(tiles) == 6 and sum(columns > 16 for _, columns in tiles) >= 5 and tiles[0][1] > 16

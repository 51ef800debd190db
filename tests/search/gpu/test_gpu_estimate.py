import numpy as np

from tenset.learning.models.table import new_model
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.task import Program, Task
from tenset.search.gpu.demands import _bank_cycles
from tenset.search.gpu.estimate import estimate_of, peak_seconds
from tenset.search.space import Space
from tenset.tuning.task_search import TaskSearch
from tests.gpu_runs import H100, gpu_task


def copying(threads, is_transposed=False):
    x = placeholder("x", (2048, 2048))
    y = compute("y", x.shape, lambda i, j: x(j, i) if is_transposed else x(i, j))
    steps = [
        ["FU", 1, [0, 1]],
        ["SP", 1, 0, x.size, [threads], 1],
        ["AN", 1, 0, 5],
        ["AN", 1, 1, 6],
    ]
    return ComputeGraph.of([x, y], ["x", "y"]), steps


def test_scattered_reads_and_blocks_of_a_few_threads_are_slower():
    plain, scattered, few = (
        estimate_of(*each, H100, 0) for each in (copying(256), copying(256, True), copying(8))
    )
    assert scattered.seconds > 2 * plain.seconds and few.seconds > 5 * plain.seconds
    assert few.bound == "latency"


def test_banks_serve_one_word_each_in_a_cycle():
    strides = {0: 1, 4: 1, 8: 2, 128: 32, 132: 1}  # in bytes, between threads
    assert {step: _bank_cycles([step * n for n in range(32)], 1) for step in strides} == strides
    assert _bank_cycles([16 * n for n in range(32)], 4) == 4
    assert _bank_cycles([16 * (n // 8) for n in range(32)], 4) == 2


def test_a_large_product_is_best_in_tiles_and_never_beats_the_peak():
    task = gpu_task("float[2048,1024] x", "y = MatMul(x, w)", w=(1024, 2048))
    space, best = Space(task, H100, 0), {}
    for kind in space.kinds:
        programs = [space.sample({"sketch": kind}).program for _ in range(12)]
        found = filter(None, (estimate_of(*task.paired(each), H100, 0) for each in programs))
        best[kind[1]] = min(found).seconds / peak_seconds(task.graph, H100, 0)
    assert 1 < best["tiles"] < 3 < best["direct"]


def test_a_tile_spills_in_a_block_that_leaves_its_threads_too_few_registers():
    task = gpu_task("float[2048,1024] x", "y = MatMul(x, w)", w=(1024, 2048))
    tile = {"sketch": ("matrix", "tiles"), "tile_y": (8, 8, 1), "tile_x": (2, 8, 4), "step": 16}
    programs = (Space(task, H100, 0).sample(tile | {"threads": n}).program for n in (256, 512))
    roomy, crowded = (estimate_of(*task.paired(each), H100, 0).bound for each in programs)
    assert crowded == "spills" != roomy


def test_a_program_past_a_limit_gets_no_score_from_any_model():
    (graph, fitting), (_, crowded) = copying(1024), copying(2048)
    for kind in ("analytical", "random", "xgb"):
        search = TaskSearch(0, Task("", {"direct": graph}), H100, new_model(kind, 0), 0)
        scores = search.score([Program("direct", fitting), Program("direct", crowded)])
        assert np.isnan(scores).tolist() == [False, True]

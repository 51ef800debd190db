"""Candidates sampled, featurized and scored a second on one core, against MetaSchedule.

Ours are for ResNet-50's tasks, in batches of 256, with the shipped model. MetaSchedule samples
and featurizes one of its 1x1 convolutions, the simplest kind, and is not charged for scoring.
"""

import os
import time

import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

from tenset.backend.targets import host_target, tvm_target
from tenset.learning.models.table import load_model, shipped_model_path
from tenset.program.machine import machine_of
from tenset.tuning.imported import built_in_tasks
from tenset.tuning.task_search import TaskSearch

BATCH = 256


def ours() -> tuple[float, float]:
    """With the sampling, and without."""
    machine, model = machine_of(host_target(), 2), load_model(shipped_model_path())
    tasks = built_in_tasks("resnet_50")
    searches = [TaskSearch(0, task, machine, model, 0) for task in tasks]
    searches[0].sample(1)  # loads the compiled featurizer
    start = time.perf_counter()
    batches = [
        (search, [search.space.sample().program for _ in range(BATCH)]) for search in 4 * searches
    ]
    sampled = time.perf_counter()
    count = sum(len(search.score(programs)) for search, programs in batches)
    end = time.perf_counter()
    return count / (end - start), count / (end - sampled)


def metaschedule() -> float:
    image, weights = te.placeholder((196, 1024)), te.placeholder((1024, 256))
    k = te.reduce_axis((0, 1024))
    product = te.compute((196, 256), lambda p, f: te.sum(image[p, k] * weights[k, f], k))
    context = ms.TuneContext(
        te.create_prim_func([image, weights, product]),
        num_threads=1,
        target=tvm.target.Target(tvm_target(host_target()) | {"num-cores": 2}),
        space_generator="post-order-apply",
        search_strategy="replay-trace",
    )
    context.pre_tuning(BATCH, BATCH, context.generate_design_space())
    start = time.perf_counter()
    features = ms.feature_extractor.PerStoreFeature().extract_from(
        context, context.generate_measure_candidates()
    )
    return len(features) / (time.perf_counter() - start)


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    (our_rate, scoring_rate), their_rate = ours(), metaschedule()
    print(
        f"tenset {our_rate:.0f} a second, MetaSchedule {their_rate:.0f}: "
        f"{our_rate / their_rate:.0f} times as many; "
        f"tenset featurizes and scores {scoring_rate:.0f}"
    )

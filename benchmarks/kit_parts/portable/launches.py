"""The cost of one parallel loop on a library's pool, at each number of threads."""

import statistics

import numpy as np

from tenset.runtime.library import load

from .job import Job
from .linking import add_weights, link
from .report import counted, say

_LAUNCHES, _CALLS = 500, 15
_SHARE_SECONDS = 10e-6


def measure_launches(job: Job) -> None:
    """The caller may finish an empty loop before any other thread has seen it. So a second loop
    gives each thread some work, and what it takes beyond that is the cost."""
    link(job, job.kit / "launches", path := job.scratch / "launches.so")
    add_weights(job, path, (), 0)
    for threads in job.thread_counts:
        library, costs = load(path, threads), []
        for share in (0, _SHARE_SECONDS):
            wanted = np.array([_LAUNCHES, share * threads], np.float32)
            seconds = statistics.median(float(library(wanted)[0]) for _ in range(_CALLS))
            costs.append((seconds - share) * 1e6)
        del library
        figures = f"{costs[0]:.2f} us empty, {costs[1]:.2f} us beyond its work"
        say(f"a launch, {counted(threads, 'thread')}: {figures}")
        with job.report.editing() as contents:
            row = {"threads": threads, "empty_us": costs[0], "overhead_us": costs[1]}
            contents["launches"].append(row)

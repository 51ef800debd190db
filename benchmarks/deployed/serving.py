"""Speed in a process that serves: with many callers, and from a library for several CPUs."""

import os
import statistics
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np

import tenset
from benchmarks.deployed.files import NETWORKS, Files
from tenset.backend.targets import missing_features, resolve_target
from tenset.frontend.source import ModelSource
from tenset.measure.callers import best_peer, serve_in_turns
from tenset.measure.timing import time_in_turns
from tenset.runtime.cores import default_threads

_SECONDS = 12
_HIDDEN = {"x86-64-v3": "avx512f", "x86-64-v4": ""}  # so that a better CPU chooses that target


def callers(files: Files) -> Iterator[str]:
    session, feeds = tenset.InferenceSession(files.library("minilm")), files.sentences()
    source = ModelSource.of_file(files.onnx("minilm"))
    for count in (1, 2, 8, 32):
        peer = best_peer(source, feeds, count, default_threads(), _SECONDS)
        engines = partial(session.run, None), peer.serve
        ours, theirs = serve_in_turns(engines, feeds, count, _SECONDS)
        (median, p99), (their_median, their_p99) = (
            np.percentile(each.latencies, [50, 99]) * 1e3 for each in (ours, theirs)
        )
        yield (
            f"{count} callers: {ours.calls_per_second:.0f} calls/s over ONNX Runtime's "
            f"{theirs.calls_per_second:.0f} (threads: {peer.threads}, spinning: {peer.spins}) is "
            f"{ours.calls_per_second / theirs.calls_per_second:.2f}; median {median:.1f} and "
            f"{their_median:.1f} ms; p99 {p99:.1f} and {their_p99:.1f} ms"
        )


def targets(files: Files) -> Iterator[str]:
    """Without trials, whose noise would give the two libraries different programs."""
    for network in NETWORKS:
        both = files.library(network, f"{network}_both", n_trials=0, targets=[*_HIDDEN])
        feed, alone_bytes = files.feed(network), 0
        for cpu, hidden in _HIDDEN.items():
            target = f"llvm -mcpu={cpu}"
            alone = files.library(network, f"{network}_{cpu}", n_trials=0, target=target)
            alone_bytes += alone.stat().st_size
            if missing_features(resolve_target(target)):
                yield f"{network}, {cpu}: this CPU cannot run it"
                continue
            with mock.patch.dict(os.environ, TENSET_DISABLE_CPU_FEATURES=hidden):
                pair = [tenset.load(path) for path in (both, alone)]
            assert pair[0].target == pair[1].target
            assert np.array_equal(*(library(feed) for library in pair))
            times = time_in_turns([partial(library, feed) for library in pair], _SECONDS)
            ratio = statistics.median(times[0]) / statistics.median(times[1])
            del pair  # the choice is made as the file is loaded
            yield f"{network}, {cpu}: the same bits, in {ratio:.3f} of the time of its own library"
        yield f"{network}: {both.stat().st_size / 1e6:.0f} MB; apart, {alone_bytes / 1e6:.0f}"

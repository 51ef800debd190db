"""MetaSchedule's candidates as a model takes them, with TVM's own per-store features."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm.s_tir import meta_schedule as ms

from tenset.learning.dataset.programs import Programs, Source, steps_of_trace
from tenset.learning.dataset.store import TaskOnMachine
from tenset.learning.features.lists import PER_STORE, STORE_SLOTS, STORE_WIDTH
from tenset.program.machine import Machine, machine_of
from tenset.program.target import Target
from tenset.records.record import FAILED_COST

_ARITHMETIC = slice(0, 7)  # the logarithms of a store's counts of float operations
# A store's row has a block of columns for each buffer that it touches, from this column on.
_FIRST_BUFFER, _BUFFER_WIDTH = 57, 18
_BYTES, _CACHE_LINES = 3, 5  # within a block
# TVM is asked for more buffers than are kept, so that its order does not decide which those are.
_BUFFERS_ASKED, _BUFFERS_KEPT = 64, 5


def _target_of(context: Any) -> tuple[Target, int]:
    attributes = context.target.attrs
    options = {
        name: ",".join(attributes[name]) if name == "mattr" else str(attributes[name])
        for name in ("mcpu", "mattr", "mtriple", "model", "arch")
        if name in attributes
    }
    cores = int(attributes["num-cores"]) if "num-cores" in attributes else 1
    return Target(context.target.kind.name, tuple(options.items())), cores


def machine_in(context: Any) -> Machine:
    return machine_of(*_target_of(context))


def owner_of(context: Any) -> TaskOnMachine:
    target, cores = _target_of(context)
    return TaskOnMachine(f"{tvm_ffi.structural_hash(context.mod):x}", f"{target}, {cores} cores")


def latency_of(run_seconds: Sequence[Any] | None) -> float:
    """The median, as TVM's own models take; infinite for a failed run."""
    seconds = statistics.median(map(float, run_seconds or [math.inf]))
    return seconds if 0 < seconds < FAILED_COST else math.inf


def _with_busiest_buffers(stores: np.ndarray) -> np.ndarray:
    """In TVM's order, but with ties broken by the other features.

    TVM breaks them by name and then by address, which gives one program several rows.
    """
    end = _FIRST_BUFFER + _BUFFERS_ASKED * _BUFFER_WIDTH
    buffers = stores[:, _FIRST_BUFFER:end].reshape(len(stores), _BUFFERS_ASKED, _BUFFER_WIDTH)
    keys = -np.moveaxis(buffers, 2, 0)
    order = np.lexsort([*keys, keys[_BYTES], keys[_CACHE_LINES]])[:, :_BUFFERS_KEPT]
    kept = np.take_along_axis(buffers, order[:, :, None], axis=1).reshape(len(stores), -1)
    return np.hstack([stores[:, :_FIRST_BUFFER], kept, stores[:, end:]])


def programs_of(context: Any, candidates: Sequence[Any]) -> Programs:
    """The stores with the most arithmetic come first, and those past the last slot are left out."""
    candidates, machine = list(candidates), machine_in(context)
    rows = np.zeros((len(candidates), STORE_SLOTS, STORE_WIDTH), np.float16)
    extracted = ms.feature_extractor.PerStoreFeature(_BUFFERS_ASKED).extract_from(
        context, candidates
    )
    for row, tensor in zip(rows, extracted, strict=True):
        if len(stores := np.nan_to_num(tensor.numpy(), posinf=0, neginf=0)):
            order = np.argsort(-stores[:, _ARITHMETIC].max(axis=1), kind="stable")[:STORE_SLOTS]
            row[: len(order)] = _with_busiest_buffers(stores[order])
    traces = [each.sch.trace for each in candidates]
    return Programs(
        rows.reshape(len(candidates), len(PER_STORE.names)),
        lambda: [Source(steps_of_trace(trace.as_json()), None, machine) for trace in traces],
        PER_STORE,
    )

"""Many calls of MiniLM at random sizes, bad ones among them, from C and from Python at once."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import tenset
from benchmarks.deployed.c_api import CallError, Context, Status
from benchmarks.deployed.files import Files
from tenset.frontend.onnx_runtime import open_session
from tenset.measure.reference import relative_error

Feed = dict[str, np.ndarray]
_CALLS, _STRETCHES, _CALLERS, _CASES = 100_000, 10, 4, 1000
_BAD_SHARE, _TOLERANCE = 0.2, 1e-4
_SPOILERS: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {
    "a token beyond the table": lambda ids: ids + 40_000,
    "a token far below it": lambda ids: ids - 2**62,
    "too long": lambda ids: np.ones((len(ids), 513), "int64"),
    "another length than the mask's": lambda ids: np.ones(np.add(ids.shape, (0, 2)), "int64"),
    "another type": lambda ids: ids.astype("float32"),
    "another rank": lambda ids: ids[0],
}


def soak(files: Files) -> Iterator[str]:
    """A result must have the bits of its first one, which ONNX Runtime's bears out."""
    path, generator = files.library("minilm"), np.random.default_rng(0)
    session, peer = tenset.InferenceSession(path), open_session(files.onnx("minilm"), 1)
    cases = []
    for feed in (_random_feed(generator) for _ in range(_CASES)):
        (first,) = session.run(None, feed)
        if first.size:
            assert relative_error([first], peer.run(None, feed)) < _TOLERANCE
        cases.append((feed, hash(first.tobytes()), first.shape))
    del peer
    counts: Counter[str] = Counter()
    resident = []
    with ThreadPoolExecutor(_CALLERS) as threads:
        for stretch in range(_STRETCHES):
            seeds = range(stretch * _CALLERS, (stretch + 1) * _CALLERS)
            for own in threads.map(lambda seed: _keep_calling(path, session, cases, seed), seeds):
                counts += own
            resident.append(psutil.Process().memory_info().rss / 1e6)
    yield f"{counts.total():,} calls: " + ", ".join(f"{n:,} {x}" for x, n in counts.most_common())
    yield "Resident MB after each tenth: " + " ".join(f"{each:.0f}" for each in resident)


def _random_feed(generator: np.random.Generator) -> Feed:
    """Mostly short, with some empty and some of the greatest length."""
    longest = generator.choice([24, 100, 512], p=[0.93, 0.06, 0.01])
    shape = generator.choice(4, p=[0.02, 0.7, 0.2, 0.08]), generator.integers(2, longest + 1)
    ids = generator.integers(0, 30522, shape)
    mask = np.arange(shape[1]) < generator.integers(1, shape[1] + 1, (shape[0], 1))
    return {"input_ids": ids, "attention_mask": mask.astype("int64"), "token_type_ids": ids % 2}


def _keep_calling(path: Path, session: tenset.InferenceSession, cases: list, seed: int) -> Counter:
    generator, counts = np.random.default_rng(seed), Counter[str]()
    with Context(path) as context:
        for _ in range(_CALLS // _STRETCHES // _CALLERS):
            feed, digest, shape = cases[generator.integers(len(cases))]
            is_bad = bool(feed["input_ids"].size) and generator.random() < _BAD_SHARE
            if is_bad:
                spoil = generator.choice([*_SPOILERS.values()])
                feed = feed | {"input_ids": spoil(feed["input_ids"])}
            try:
                (y,) = _disturbed(context, feed, generator) if seed % 2 else session.run(None, feed)
            except (CallError, tenset.TensetError) as error:
                status = getattr(error, "status", Status.BAD_INPUT)
                is_due = is_bad or status in (Status.CANCELLED, Status.NO_MEMORY)
                counts[status.name.lower().replace("_", " ") if is_due else "WRONGLY REFUSED"] += 1
            else:
                is_right = not is_bad and (hash(y.tobytes()), y.shape) == (digest, shape)
                counts["right" if is_right else "WRONG"] += 1
    return counts


def _disturbed(context: Context, feed: Feed, generator: np.random.Generator) -> list:
    """Now and then it has too little memory, gives its arena back, or is cancelled."""
    chance = generator.random()
    context.call("limit_memory", int(generator.integers(1, 400_000)) * (chance < 0.02))
    if 0.02 <= chance < 0.04:
        context.call("release_memory")
    if chance < 0.98:
        return context.run(*feed.values())
    timer = threading.Timer(generator.random() * 0.01, context.cancel)
    timer.start()
    try:
        return context.run(*feed.values())
    finally:
        timer.join()

"""silero-vad hears a stream, 32 ms at a time, and must find the same segments of speech."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.published_models.downloads import from_wheel
from benchmarks.published_models.engines import Feed
from benchmarks.published_models.piper import speech
from benchmarks.published_models.workload import Agreement, Case, Engines, Workload

_SIZES = [(16000, 1), (8000, 1), (16000, 3)]  # sample rate, and streams side by side
_CHUNK_SECONDS, _CONTEXT_SECONDS = 0.032, 0.004  # each chunk follows the end of the last
_START_THRESHOLD, _END_THRESHOLD = 0.5, 0.35
_TOLERANCE = 1e-3  # in a probability


def cases(folder: Path, peers: Engines) -> Iterator[Case]:
    recordings = {rate: _recording(folder, rate) for rate in dict(_SIZES)}
    for rate, streams in _SIZES:
        audio = np.stack([np.roll(recordings[rate], -3 * rate * n) for n in range(streams)])
        chunk, context = round(rate * _CHUNK_SECONDS), round(rate * _CONTEXT_SECONDS)
        feeds = [
            {"input": audio[:, end - chunk - context : end].copy(), "sr": np.array(rate, np.int64)}
            for end in range(chunk + context, audio.shape[1], chunk)
        ]
        size = f"{streams} x {len(feeds)} chunks, {rate // 1000} kHz"
        yield Case(size, partial(_listen, feeds), partial(_check, feeds))


def _recording(folder: Path, rate: int) -> np.ndarray:
    """Sentences with a second's pause around each, over a faint hiss."""
    wave = np.concatenate([np.pad(sentence, rate // 2) for sentence in speech(folder, rate)])
    return wave + np.random.default_rng(0).normal(0, 1e-3, wave.size).astype(np.float32)


def _listen(feeds: Sequence[Feed], engines: Engines) -> np.ndarray:
    """The probability of speech, by stream and chunk."""
    zeros = np.zeros((2, len(feeds[0]["input"]), 128), np.float32)
    step = engines["silero"].start({"stateN": "state"}, {"state": zeros})
    return np.hstack([step(feed, ["output"])[0] for feed in feeds])


def _boundaries(probabilities: np.ndarray) -> list[int]:
    """The chunks where speech starts and ends, by turns."""
    boundaries: list[int] = []
    for chunk, probability in enumerate(probabilities):
        is_speaking = len(boundaries) % 2
        if probability < _END_THRESHOLD if is_speaking else probability > _START_THRESHOLD:
            boundaries.append(chunk)
    return boundaries


def _check(feeds: Sequence[Feed], *sides: Engines) -> Agreement:
    heard = [_listen(feeds, side) for side in sides]
    ours, expected = ([_boundaries(stream) for stream in each] for each in heard)
    is_same = all(ours) and ours == expected and np.allclose(*heard, rtol=0, atol=_TOLERANCE)
    seconds = np.array(ours[0]) * _CHUNK_SECONDS
    segments = zip(seconds[::2], seconds[1::2], strict=False)
    return Agreement(is_same, ", ".join(f"{start:.1f}-{end:.1f} s" for start, end in segments))


WORKLOAD = Workload(
    {"silero": partial(from_wheel, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx")},
    cases,
    mix_goal=0.80,
)

"""A Piper voice speaks sentences. Its speech is also what Whisper and silero-vad listen to.

Its output is random. So the waveforms must agree with the noise at 0, where it is also timed,
since both then make the same number of samples. With the usual noise, the length must be plausible.
"""

import json
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

from benchmarks.published_models.downloads import fetched, from_hub
from benchmarks.published_models.engines import Feed, OnnxRuntimeEngine
from benchmarks.published_models.texts import SPOKEN
from benchmarks.published_models.workload import Agreement, Case, Engines, Workload

_REPOSITORY = "rhasspy/piper-voices"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SAMPLE_RATE = 22050
_NO_NOISE, _USUAL_NOISE = (0, 1, 0), (0.667, 1, 0.333)  # of the sound, the pace, the durations
_TOLERANCE = 0.01  # of the waveform's norm; rounding grows through a vocoder
_PLAUSIBLE_STRETCH = 1.3

_write = partial(from_hub, _REPOSITORY, _VOICE)


def cases(folder: Path, peers: Engines) -> Iterator[Case]:
    for sentence in SPOKEN:
        feed = _feed(sentence)
        yield Case(f"{feed['input'].size} symbols", partial(_speak, feed), partial(_check, feed))


def speech(folder: Path, sample_rate: int) -> list[np.ndarray]:
    """Each of `SPOKEN`, by ONNX Runtime, and the same in every run."""
    engines = {"piper": OnnxRuntimeEngine(fetched(folder, "piper", _write), threads=1)}
    waves = (_speak(_feed(sentence), engines) for sentence in SPOKEN)
    return [resample_poly(wave, sample_rate, _SAMPLE_RATE).astype(np.float32) for wave in waves]


@cache  # a second one corrupts the tables of eSpeak
def _phonemizer() -> Any:
    from piper.phonemize_espeak import EspeakPhonemizer  # here, since no other model needs it

    return EspeakPhonemizer()


def _feed(sentence: str) -> Feed:
    settings = json.loads(Path(hf_hub_download(_REPOSITORY, f"{_VOICE}.json")).read_bytes())
    (phonemes,) = _phonemizer().phonemize(settings["espeak"]["voice"], sentence)
    symbols = "_".join(["^", *phonemes, "$"])  # begin, end, and a pad between each two
    ids = [number for symbol in symbols for number in settings["phoneme_id_map"][symbol]]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array(_NO_NOISE, np.float32),
    }


def _speak(feed: Feed, engines: Engines) -> np.ndarray:
    return engines["piper"].run(feed, ["output"])[0].ravel()


def _check(feed: Feed, ours: Engines, peers: Engines) -> Agreement:
    wave, expected = _speak(feed, ours), _speak(feed, peers)
    if wave.size != expected.size:
        return Agreement(False, f"{wave.size} samples, not {expected.size}")
    error = np.linalg.norm(wave - expected) / np.linalg.norm(expected)
    noisy = _speak({**feed, "scales": np.array(_USUAL_NOISE, np.float32)}, ours)
    is_plausible = (
        1 / _PLAUSIBLE_STRETCH < noisy.size / expected.size < _PLAUSIBLE_STRETCH
        and np.isfinite(noisy).all()
        and not np.array_equal(noisy, wave)
    )
    seconds, noisy_seconds = wave.size / _SAMPLE_RATE, noisy.size / _SAMPLE_RATE
    found = f"{seconds:.1f} s, error {error:.0e}; {noisy_seconds:.1f} s with noise"
    return Agreement(bool(error < _TOLERANCE and is_plausible), found)


WORKLOAD = Workload({"piper": _write}, cases, mix_goal=0.80)

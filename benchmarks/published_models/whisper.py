"""whisper-tiny's encoder and merged decoder transcribe speech, and must choose the same tokens."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from scipy.signal import get_window

from benchmarks.published_models.downloads import from_hub, tokenizer_of
from benchmarks.published_models.piper import speech
from benchmarks.published_models.workload import Agreement, Case, Engines, Workload

_REPOSITORY = "Xenova/whisper-tiny"
_SAMPLE_RATE, _WINDOW, _HOP, _FRAMES, _BANDS = 16000, 400, 160, 3000, 80
_PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
_END_OF_TEXT = 50257  # the tokens after it are not text
_MOST_TOKENS = 128
_EMPTY = np.zeros((1, 6, 0, 64), np.float32)
_SELF_CACHE, _CROSS_CACHE = (
    {
        f"present.{layer}.{side}.{part}": f"past_key_values.{layer}.{side}.{part}"
        for layer in range(4)
        for part in ("key", "value")
    }
    for side in ("decoder", "encoder")
)


def cases(folder: Path, peers: Engines) -> Iterator[Case]:
    tokenizer = tokenizer_of(_REPOSITORY)
    prompt = [tokenizer.token_to_id(token) for token in _PROMPT]

    def check(features: np.ndarray, *sides: Engines) -> Agreement:
        ours, expected = (_transcribe(prompt, features, side) for side in sides)
        return Agreement(ours == expected, tokenizer.decode(ours))

    sentences = speech(folder, _SAMPLE_RATE)
    for wave in (sentences[0], np.concatenate(sentences)):
        features, size = _log_mel(wave), f"{wave.size / _SAMPLE_RATE:.0f} s of speech"
        yield Case(size, partial(_transcribe, prompt, features), partial(check, features))


def _transcribe(prompt: Sequence[int], features: np.ndarray, engines: Engines) -> list[int]:
    (encoded,) = engines["whisper_encoder"].run({"input_features": features}, ["last_hidden_state"])
    step = engines["whisper_decoder"].start(
        _SELF_CACHE, dict.fromkeys(_SELF_CACHE.values(), _EMPTY)
    )
    feed = {
        "input_ids": np.array([prompt], np.int64),
        "encoder_hidden_states": encoded,
        "use_cache_branch": np.array([False]),
        **dict.fromkeys(_CROSS_CACHE.values(), _EMPTY),
    }
    # Only the first step gives the cross-attention cache. Later ones give it empty: it is no state.
    logits, *cross_cache = step(feed, ["logits", *_CROSS_CACHE])
    feed |= zip(_CROSS_CACHE.values(), cross_cache, strict=True)
    feed["use_cache_branch"] = np.array([True])
    tokens: list[int] = []
    while len(tokens) < _MOST_TOKENS:
        token = int(logits[0, -1, : _END_OF_TEXT + 1].argmax())
        if token == _END_OF_TEXT:
            break
        tokens.append(token)
        (logits,) = step(feed | {"input_ids": np.array([[token]], np.int64)}, ["logits"])
    return tokens


def _log_mel(wave: np.ndarray) -> np.ndarray:
    """Whisper always hears 30 seconds."""
    padded = np.pad(np.pad(wave, (0, _FRAMES * _HOP - wave.size)), _WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::_HOP][:_FRAMES]
    power = np.abs(np.fft.rfft(frames * get_window("hann", _WINDOW))) ** 2
    levels = np.log10(np.maximum(_mel_filters() @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8)[None] / 4 + 1).astype(np.float32, order="C")


def _mel_filters() -> np.ndarray:
    """Triangles of equal area on Slaney's scale: linear up to 1 kHz, which is 15 mels, then not."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_SAMPLE_RATE / 2 / 1000) / log_step, _BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    hertz = np.fft.rfftfreq(_WINDOW, 1 / _SAMPLE_RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, each, [0, 2 / np.ptp(each), 0]) for each in corners])


WORKLOAD = Workload(
    {
        "whisper_encoder": partial(from_hub, _REPOSITORY, "onnx/encoder_model.onnx"),
        "whisper_decoder": partial(from_hub, _REPOSITORY, "onnx/decoder_model_merged.onnx"),
    },
    cases,
    mix_goal=0.80,
)

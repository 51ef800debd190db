"""distilgpt2 continues a prompt greedily, and must choose the same tokens."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.published_models.downloads import from_hub_or_optimum, tokenizer_of
from benchmarks.published_models.texts import SPOKEN, passage
from benchmarks.published_models.workload import Agreement, Case, Engines, Workload

_WEIGHTS = "distilbert/distilgpt2"
_PROMPT_TOKENS = (11, 150)
_NEW_TOKENS = 64
_TIES = {
    f"present.{layer}.{part}": f"past_key_values.{layer}.{part}"
    for layer in range(6)
    for part in ("key", "value")
}
_EMPTY_CACHE = dict.fromkeys(_TIES.values(), np.zeros((1, 12, 0, 64), np.float32))


def cases(folder: Path, peers: Engines) -> Iterator[Case]:
    tokenizer = tokenizer_of(_WEIGHTS)
    inputs = {port.name for port in peers["distilgpt2"].session.get_inputs()}

    def check(prompt: Sequence[int], *sides: Engines) -> Agreement:
        ours, expected = (_generate(inputs, prompt, side) for side in sides)
        return Agreement(ours == expected, tokenizer.decode(ours))

    for tokens in _PROMPT_TOKENS:
        prompt = tokenizer.encode(f"{SPOKEN[-1]} {passage(tokens)}").ids[:tokens]
        size = f"{tokens} + {_NEW_TOKENS} tokens"
        yield Case(size, partial(_generate, inputs, prompt), partial(check, prompt))


def _generate(inputs: Collection[str], prompt: Sequence[int], engines: Engines) -> list[int]:
    step = engines["distilgpt2"].start(_TIES, _EMPTY_CACHE)
    tokens, cached = list(prompt), 0
    for _ in range(_NEW_TOKENS):
        feed = {
            "input_ids": np.array([tokens[cached:]], np.int64),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
        }
        # Which of these a file has depends on the version of Optimum that exported it.
        if "position_ids" in inputs:
            feed["position_ids"] = np.arange(cached, len(tokens), dtype=np.int64)[None]
        if "use_cache_branch" in inputs:
            feed["use_cache_branch"] = np.array([cached > 0])
        (logits,) = step(feed, ["logits"])
        cached = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


_write = partial(
    from_hub_or_optimum, "Xenova/distilgpt2", "onnx/decoder_model_merged.onnx",
    _WEIGHTS, "text-generation-with-past",
)  # fmt: skip
WORKLOAD = Workload({"distilgpt2": _write}, cases, mix_goal=0.75)

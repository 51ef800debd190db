"""SmolLM2-135M-Instruct reads real text: a prompt at once, and then a token at a time.

The tokens are the text's own, not the model's choice, so that every engine does the same work.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from scipy.special import log_softmax

from benchmarks.published_models.downloads import from_optimum, tokenizer_of
from benchmarks.published_models.engines import Engine
from benchmarks.published_models.texts import SPOKEN, passage
from benchmarks.quantized_models.quantizers import to_4_bits
from benchmarks.quantized_models.workload import Case, Scores, Task, Workload

_WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_TOKENS = (11, 150)
_NEW_TOKENS = 32
_SCORED_PROMPT_TOKENS = 256
_TIES = {
    f"present.{layer}.{part}": f"past_key_values.{layer}.{part}"
    for layer in range(30)
    for part in ("key", "value")
}
_EMPTY_CACHE = dict.fromkeys(_TIES.values(), np.zeros((1, 3, 0, 64), np.float32))
_CACHE_BYTES_PER_TOKEN = len(_TIES) * 3 * 64 * 4


@cache
def _text() -> np.ndarray:
    return np.array(tokenizer_of(_WEIGHTS).encode(f"{SPOKEN[-1]} {passage(0)}").ids, np.int64)


def _read(engine: Engine, prompt_tokens: int) -> Iterator[np.ndarray]:
    """The logits of the prompt, and then of each new token."""
    step, cached = engine.start(_TIES, _EMPTY_CACHE), 0
    for total in range(prompt_tokens, prompt_tokens + _NEW_TOKENS + 1):
        feed = {
            "input_ids": _text()[None, cached:total],
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(cached, total, dtype=np.int64)[None],
        }
        yield step(feed, ["logits"])[0][0]
        cached = total


def _prompt(tokens: int, engine: Engine) -> Callable[[], object]:
    return lambda: next(_read(engine, tokens))


def _token(prompt_tokens: int, engine: Engine) -> Callable[[], object]:
    """Once in a while a call reads the prompt again, which the median ignores."""

    def endlessly() -> Iterator[np.ndarray]:
        while True:
            yield from _read(engine, prompt_tokens)

    steps = endlessly()
    for _ in range(_NEW_TOKENS + 2):  # an engine may generate code at each size that is new to it
        next(steps)
    return partial(next, steps)


def _cases(network: Path) -> Iterator[Case]:
    weight_bytes = _packed_bytes(onnx.load(network).graph)
    for tokens in _PROMPT_TOKENS:
        yield Case(f"a prompt of {tokens}", partial(_prompt, tokens))
    for tokens in _PROMPT_TOKENS:
        read_bytes = weight_bytes + (tokens + _NEW_TOKENS // 2) * _CACHE_BYTES_PER_TOKEN
        yield Case(f"a token after {tokens}", partial(_token, tokens), read_bytes)


def _packed_bytes(graph: onnx.GraphProto) -> int:
    """Of the 4-bit weights and their scales. A token reads just one row of the embedding."""
    names = {name for node in graph.node if node.op_type == "MatMulNBits" for name in node.input}
    tensors = (tensor for tensor in graph.initializer if tensor.name in names)
    return sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in tensors)


def _log_probabilities(engine: Engine) -> np.ndarray:
    logits = _read(engine, _SCORED_PROMPT_TOKENS)
    return np.concatenate([log_softmax(each, axis=1) for each in logits])


def _score(predicted: np.ndarray, by_float_model: np.ndarray) -> Scores:
    following = _text()[1 : len(predicted) + 1]
    return {
        "log-probability of the next token": predicted[np.arange(len(predicted)), following],
        "top token is the float model's": predicted.argmax(axis=1) == by_float_model.argmax(axis=1),
    }


_write = partial(from_optimum, _WEIGHTS, "text-generation-with-past")
_TASK = Task("smollm2", _write, _cases, _log_probabilities, _score)
FOUR_BITS = Workload(_TASK, partial(to_4_bits, accuracy_level=4))
FOUR_BITS_IN_FLOAT = Workload(
    _TASK,
    partial(to_4_bits, accuracy_level=0),
    # Or else it rounds activations to 8 bits, as it should only at level 4.
    openvino_settings={"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
)

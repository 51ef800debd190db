"""all-MiniLM-L6-v2 embeds the sentences of a manual, each of which should be near to the next."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.published_models.downloads import from_hub, tokenizer_of
from benchmarks.published_models.engines import Engine, Feed
from benchmarks.published_models.minilm import REPOSITORY, embed, mix, padded
from benchmarks.published_models.texts import documentation_sentences
from benchmarks.quantized_models.quantizers import to_4_bits
from benchmarks.quantized_models.workload import ONNX_RUNTIME, Case, Scores, Task, Workload, cosines

_SENTENCES, _BATCH = 192, 16


def _cases(_: Path) -> Iterator[Case]:
    def prepare(feed: Feed, engine: Engine) -> Callable[[], object]:
        return partial(engine.run, feed, ["last_hidden_state"])

    return (Case(size, partial(prepare, feed)) for size, feed in mix())


def _embeddings(engine: Engine) -> np.ndarray:
    tokenizer = tokenizer_of(REPOSITORY)
    rows = [tokenizer.encode(each).ids for each in documentation_sentences()[:_SENTENCES]]
    batches = (padded(rows[first : first + _BATCH]) for first in range(0, len(rows), _BATCH))
    return np.concatenate([embed(batch, engine) for batch in batches])


def _similarities(embeddings: np.ndarray) -> np.ndarray:
    """Of each sentence to the others, with -inf for itself."""
    similarities = embeddings @ embeddings.T
    np.fill_diagonal(similarities, -np.inf)
    return similarities


def _score(embeddings: np.ndarray, float_embeddings: np.ndarray) -> Scores:
    similarities = _similarities(embeddings)
    farther = (similarities[:-1] < similarities.diagonal(1)[:, None]).sum(axis=1) - 1
    float_nearest = _similarities(float_embeddings).argmax(axis=1)
    return {
        "share of sentences farther than the next": farther / (len(embeddings) - 2),
        "nearest sentence is the float model's": similarities.argmax(axis=1) == float_nearest,
        "cosine with the float embedding": cosines(embeddings, float_embeddings),
    }


def _download_quantized(_: Path, path: Path) -> None:
    from_hub(REPOSITORY, "onnx/model_quantized.onnx", path)


_write = partial(from_hub, REPOSITORY, "onnx/model.onnx")
_TASK = Task("minilm", _write, _cases, _embeddings, _score, is_mix=True)
DYNAMIC_INT8 = Workload(_TASK, _download_quantized, goal=0.80, rivals=(ONNX_RUNTIME,))
FOUR_BITS = Workload(_TASK, partial(to_4_bits, accuracy_level=4))

"""all-MiniLM-L6-v2 embeds batches of text, and must find the same nearest sentences."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.published_models.downloads import from_hub, tokenizer_of
from benchmarks.published_models.engines import Engine, Feed
from benchmarks.published_models.texts import documentation_sentences, passage
from benchmarks.published_models.workload import Agreement, Case, Engines, Workload

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_ALSO_FIXED = [(1, 23), (3, 77), (7, 149)]  # batch and tokens, which no tuner would choose
_SIZES = [(1, 4), (1, 9), (1, 50), (1, 128), (1, 512), (4, 512), (8, 31), (32, 4), (32, 100)]
_CORPUS_SENTENCES = 48
_NEAREST = 3
_TOLERANCE = 1e-4  # in a unit vector's elements


def cases(folder: Path, peers: Engines) -> Iterator[Case]:
    tokenizer = tokenizer_of(REPOSITORY)
    sentences = documentation_sentences()[-_CORPUS_SENTENCES:]
    corpus = padded([tokenizer.encode(sentence).ids for sentence in sentences])
    embedded_corpus = cache(partial(embed, corpus))

    def check(feed: Feed, *sides: Engines) -> Agreement:
        engines = [side["minilm"] for side in sides]
        queries = [embed(feed, engine) for engine in engines]
        nearest = [
            np.argsort(-each @ embedded_corpus(engine).T)[:, :_NEAREST]
            for each, engine in zip(queries, engines, strict=True)
        ]
        is_same = np.array_equal(*nearest) and np.allclose(*queries, rtol=0, atol=_TOLERANCE)
        return Agreement(is_same, sentences[nearest[0][0, 0]])

    for size, feed in mix():
        fixed_feed = feed if feed["input_ids"].shape in _ALSO_FIXED else None
        yield Case(size, partial(_run, feed), partial(check, feed), fixed_feed)


def mix() -> Iterator[tuple[str, Feed]]:
    """Batches of real text, each with the words for its size."""
    tokenizer = tokenizer_of(REPOSITORY)
    for batch, tokens in sorted(_SIZES + _ALSO_FIXED):
        # As in a real batch, the shorter texts are padded to the longest.
        lengths = np.linspace(tokens, max(tokens // 2, 3), batch).astype(int)
        rows = [tokenizer.encode(passage(tokens % 50 + row)).ids for row in range(batch)]
        feed = padded([[*ids[: n - 1], ids[-1]] for ids, n in zip(rows, lengths, strict=True)])
        yield f"{batch} x {tokens} tokens", feed


def padded(rows: Sequence[Sequence[int]]) -> Feed:
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for place, row in zip(ids, rows, strict=True):
        place[: len(row)] = row
    mask = (ids != 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _run(feed: Feed, engines: Engines) -> np.ndarray:
    return engines["minilm"].run(feed, ["last_hidden_state"])[0]


def embed(feed: Feed, engine: Engine) -> np.ndarray:
    pooled = (_run(feed, {"minilm": engine}) * feed["attention_mask"][..., None]).sum(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


WORKLOAD = Workload(
    {"minilm": partial(from_hub, REPOSITORY, "onnx/model.onnx")},
    cases,
    mix_goal=0.70,
    worst_size_goal=1.0,
    library_size_goal=1.2,
)

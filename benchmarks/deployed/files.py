"""The networks, their libraries and their inputs, each made once."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tenset
from benchmarks.published_models import minilm
from benchmarks.published_models.downloads import fetched, from_hub, tokenizer_of
from benchmarks.published_models.libraries import apart
from benchmarks.published_models.texts import documentation_sentences
from tenset.frontend import zoo

NETWORKS = {
    "resnet_50": lambda path: onnx.save(zoo.build("resnet_50"), path, "protobuf"),
    "minilm": partial(from_hub, minilm.REPOSITORY, "onnx/model.onnx"),
}
_SENTENCES = 256


class Files:
    def __init__(self, folder: Path, n_trials: int | None) -> None:
        self.folder, self._n_trials = folder.resolve(), n_trials
        folder.mkdir(parents=True, exist_ok=True)

    def onnx(self, network: str) -> Path:
        return fetched(self.folder, network, NETWORKS[network])

    def library(self, network: str, name: str = "", **options: Any) -> Path:
        if not (path := self.folder / f"{name or network}.so").exists():
            options = {"n_trials": self._n_trials, "log_file": path.with_suffix(".json")} | options
            apart(partial(_compile, self.onnx(network), path, options))
        return path

    def sentences(self) -> list[dict[str, np.ndarray]]:
        """One in each feed, of 8 to 50 tokens, in no order."""
        chosen = random.Random(0).sample(documentation_sentences(), _SENTENCES)
        tokenizer = tokenizer_of(minilm.REPOSITORY)
        return [minilm.padded([tokenizer.encode(sentence).ids]) for sentence in chosen]

    def feed(self, network: str) -> dict[str, np.ndarray]:
        if network == "minilm":
            return self.sentences()[0]
        (port,) = tenset.load(self.library(network)).inputs
        return {port.name: np.random.default_rng(0).standard_normal(port.shape, "float32")}


def _compile(network: Path, path: Path, options: dict[str, Any]) -> None:
    tenset.compile(network, output=path, **options)

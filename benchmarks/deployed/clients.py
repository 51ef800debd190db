"""RapidOCR and fastembed, changed only where they make their sessions."""

import os
import shutil
import site
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np

import tenset
from tenset.measure.timing import time_in_turns

if TYPE_CHECKING:
    from benchmarks.deployed.files import Files

_PACKAGES = "rapidocr-onnxruntime==1.4.4", "fastembed==0.10.0"
_TOKENIZER_FILES = "config", "tokenizer", "tokenizer_config", "special_tokens_map"
_PAGES = (736, 992, 7), (1376, 928, 10)  # width, height, lines
_SECONDS = 10


def clients(files: "Files") -> Iterator[str]:
    """In an environment of their own, which falls back on this one: they pin older packages."""
    from benchmarks.published_models.downloads import from_hub
    from benchmarks.published_models.minilm import REPOSITORY
    from benchmarks.published_models.rapidocr import page_of
    from benchmarks.published_models.texts import documentation_sentences

    folder = files.folder / "clients"
    python = folder / "env/bin/python"
    if not (ready := folder / "sentences.txt").exists():
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        pip = [python, "-m", "pip", "--quiet", "install"]
        subprocess.run([*pip, *_PACKAGES], check=True)
        subprocess.run([*pip, "--no-deps", "opencv-python-headless"], check=True)  # needs no libGL
        (packages,) = folder.glob("env/lib/*/site-packages")
        (packages / "outer.pth").write_text(
            f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
        )
        for name in _TOKENIZER_FILES:
            from_hub(REPOSITORY, f"{name}.json", folder / f"{name}.json")
        shutil.copyfile(files.onnx("minilm"), folder / "model.onnx")
        for size in _PAGES:
            page_of(*size).save(folder / f"{size[0]}x{size[1]}.png")
        ready.write_text("\n".join(documentation_sentences()[:256]))
    environment = os.environ | {"XDG_CACHE_HOME": str(folder), "ORT_DISABLE_TELEMETRY": "1"}
    command = [python, "-m", __name__, folder]
    yield from subprocess.check_output(command, env=environment, text=True).splitlines()


def _both(make: Callable[[], Any], session_class: str) -> tuple[Any, Any]:
    """The client with our sessions, and as it was published."""
    for _ in range(2):
        start = time.perf_counter()
        with mock.patch(session_class, tenset.InferenceSession):
            ours = make()
        print(f"Making the client took {time.perf_counter() - start:.2f} s", file=sys.stderr)
    return ours, make()


def _ratio(calls: list[Callable[[], object]]) -> str:
    ours, theirs = map(statistics.median, time_in_turns(calls, _SECONDS))
    return f"{ours * 1e3:.0f} ms over {theirs * 1e3:.0f} is {ours / theirs:.2f}"


def _rapidocr(folder: Path) -> None:
    from rapidocr_onnxruntime import RapidOCR

    pair = _both(RapidOCR, "rapidocr_onnxruntime.utils.infer_engine.InferenceSession")
    for page in sorted(folder.glob("*.png")):
        ours, theirs = (client(page)[0] for client in pair)
        assert [line[:2] for line in ours] == [line[:2] for line in theirs]
        scores = max(abs(float(a[2]) - float(b[2])) for a, b in zip(ours, theirs, strict=True))
        print(
            f"RapidOCR, {page.stem}: the same {len(ours)} boxes and lines, scores within "
            f"{scores:.0e}; {_ratio([partial(client, page) for client in pair])}"
        )


def _fastembed(folder: Path) -> None:
    from fastembed import TextEmbedding

    name, sentences = "sentence-transformers/all-MiniLM-L6-v2", folder / "sentences.txt"
    make = partial(TextEmbedding, name, str(folder), specific_model_path=str(folder))
    pair, texts = _both(make, "onnxruntime.InferenceSession"), sentences.read_text().splitlines()

    def embed(client: Any, batch: list[str]) -> np.ndarray:
        return np.stack(list(client.embed(batch)))

    for batch in (texts[:1], texts):
        error = np.abs(np.subtract(*(embed(client, batch) for client in pair))).max()
        assert error < 1e-5
        print(
            f"fastembed, {len(batch)} at once: vectors within {error:.0e}; "
            f"{_ratio([partial(embed, client, batch) for client in pair])}"
        )


if __name__ == "__main__":
    _rapidocr(Path(sys.argv[1]))
    _fastembed(Path(sys.argv[1]))

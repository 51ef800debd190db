"""Long attention: our latency over ONNX Runtime's, and the memory of one call by length.

MiniLM and Whisper's encoder are the files of benchmarks/published.py, compiled as there, with no
shapes. The encoder's file also gives out its attention maps, which no kernel can then leave
unstored, so it runs with and without those outputs. `layer` is one layer of attention.

The exit status is 1 if memory grows faster than the length. Files, libraries and results in FOLDER
are reused, so a run resumes. Delete one to make it again.
"""

import argparse
import ctypes
import math
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from commands import Results, run_tenset, tuned_library

from tenset.runtime.library import load
from tenset.system.files import replacing

Feed = dict[str, np.ndarray]

_HUB_FILES = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "whisper_encoder": ("Xenova/whisper-tiny", "onnx/encoder_model.onnx"),
}
_HEADS, _HEAD_SIZE = 6, 64  # of `layer`
_WIDTH = _HEADS * _HEAD_SIZE
_MOST_EXPONENT = 1.2  # of the length; stored scores make it nearly 2
_PR_SET_THP_DISABLE = 41


def published(name: str, folder: Path, models: Path) -> Path:
    if (path := models / f"{name}.onnx").exists():
        return path
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(*_HUB_FILES[name], local_dir=folder / name))


def whisper_without_maps(folder: Path, models: Path) -> Path:
    if not (path := folder / "whisper_without_maps.onnx").exists():
        model = onnx.load(published("whisper_encoder", folder, models))
        del model.graph.output[1:]
        with replacing(path) as draft:
            onnx.save(model, draft)
    return path


def layer(folder: Path, models: Path) -> Path:
    heads = " ".join(
        f"{x}0 = MatMul(x, {x}w) {x}1 = Reshape({x}0, by_head) {x} = Transpose<perm={order}>({x}1)"
        for x, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        layer (float[1, length, {_WIDTH}] x) => (float[1, length, {_WIDTH}] y)
        <int64[4] by_head = {{0, 0, {_HEADS}, {_HEAD_SIZE}}}, int64[3] whole = {{0, 0, {_WIDTH}}},
         float root = {{{math.sqrt(_HEAD_SIZE)}}}> {{
            {heads}
            scores = MatMul(q, k) scaled = Div(scores, root) shares = Softmax<axis=-1>(scaled)
            mixed = MatMul(shares, v) by_token = Transpose<perm=[0, 2, 1, 3]>(mixed)
            joined = Reshape(by_token, whole) y = MatMul(joined, yw)
        }}""")
    for number, name in enumerate("qkvy"):
        weight = _normal((_WIDTH, _WIDTH), number) / np.float32(math.sqrt(_WIDTH))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}w"))
    with replacing(path := folder / "layer.onnx") as draft:
        onnx.save(model, draft)
    return path


def _normal(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def text(tokens: int) -> Feed:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def speech(tokens: int) -> Feed:
    return {"input_features": _normal((1, 80, 2 * tokens)) / 4}


def vectors(tokens: int) -> Feed:
    return {"x": _normal((1, tokens, _WIDTH))}


class Model(NamedTuple):
    file: Callable[[Path, Path], Path]  # from FOLDER and --models
    feed: Callable[[int], Feed]
    timed_tokens: int
    lengths: Sequence[int] = ()  # at which its memory is measured


MODELS = {
    "minilm": Model(partial(published, "minilm"), text, 512, (64, 128, 256, 512)),
    "whisper_without_maps": Model(whisper_without_maps, speech, 1500),
    "whisper_encoder": Model(partial(published, "whisper_encoder"), speech, 1500),
    "layer": Model(layer, vectors, 2048, (512, 1024, 2048, 4096, 8192)),
}


def against_onnxruntime(library: Path, file: Path, feed: Feed) -> dict:
    np.savez(example := library.with_suffix(".npz"), **feed)
    flags = "--against", file, "--example-input", example
    return run_tenset(library.parent, "bench", library, *flags).result


def call_memory(library: Path, model: Model, tokens: int) -> dict:
    """In a new process, because an arena never shrinks."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return {"bytes": pool.submit(_call_bytes, library, model.feed, tokens).result()}


def _call_bytes(path: Path, feed_of: Callable[[int], Feed], tokens: int) -> int:
    """By how much one call raises the peak of resident memory, outputs and stacks included."""

    def status_bytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # huge pages would count in 2 MB steps
    library, feed = load(path), feed_of(tokens)
    library(feed_of(1))  # brings the weights in
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts afresh
    before = status_bytes("VmRSS")
    outputs = library(feed)
    after = max(status_bytes("VmHWM"), status_bytes("VmRSS"))
    del outputs
    return after - before


def print_memory(name: str, library: Path, results: Results) -> bool:
    """Returns whether it is linear between the two longest."""
    model, last, exponent = MODELS[name], None, 0.0
    for tokens in model.lengths:
        once = partial(call_memory, library, model, tokens)
        size = results.get(f"{library.stem}, memory at {tokens}", once)["bytes"]
        if last:
            exponent = math.log(size / last[1], tokens / last[0])
        cells = f"{size / 1e6:.1f} MB | {size / tokens / 1e3:.1f} kB"
        print(
            f"| {name} | {tokens:,} | {cells} | {f'{exponent:.2f}' if last else ''} |", flush=True
        )
        last = tokens, size
    return exponent <= _MOST_EXPONENT


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("--only", nargs="+", choices=MODELS, default=list(MODELS))
    add("--models", type=Path, help="a folder with minilm.onnx and whisper_encoder.onnx")
    add("--n-trials", type=int, default=200, help="for each library (default: %(default)s)")
    given = parser.parse_args()
    results, libraries = Results(folder := given.folder.resolve()), {}
    print("| model | tokens | latency | ONNX Runtime | ratio | error |\n|---|--:|--:|--:|--:|--:|")
    for name in given.only:
        model = MODELS[name]
        file = model.file(folder, (given.models or folder).absolute())
        library = libraries[name] = tuned_library(
            folder, f"{name}-trials{given.n_trials}", file, "--n-trials", given.n_trials
        )
        once = partial(against_onnxruntime, library, file, model.feed(model.timed_tokens))
        run = results.get(library.stem, once)
        print(
            f"| {name} | {model.timed_tokens:,} | {run['median_ms']:.1f} ms "
            f"| {run['onnxruntime']['median_ms']:.1f} ms | {run['ratio']:.2f} "
            f"| {run['max_relative_error']:.0e} |",
            flush=True,
        )
    print("\n| model | tokens | memory of a call | per token | grows as length to the |")
    print("|---|--:|--:|--:|--:|")
    if faster := [x for x, library in libraries.items() if not print_memory(x, library, results)]:
        sys.exit(f"The memory of {' and '.join(faster)} grows faster than the length")


if __name__ == "__main__":
    main()

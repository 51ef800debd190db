"""The peak memory of `tune --output` on large models, over the size of their weights.

Memory is the resident size of all the command's processes together.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from commands import Results, run_tenset
from networks import onnx_file


def perceptron(folder: Path, layers: int, width: int) -> Path:
    """A few very large weights, in a file of their own."""
    path = folder / f"perceptron_{layers}x{width}.onnx"
    if not path.exists():
        body = " ".join(f"h{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(h{n})" for n in range(layers))
        graph = f"g (float[4,{width}] x0) => (x{layers}) {{ {body} }}"
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {graph}')
        generator = np.random.default_rng(0)
        for n in range(layers):
            values = (generator.random((width, width), np.float32) - 0.5) * (24 / width) ** 0.5
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"w{n}"))
        onnx.save(model, path, save_as_external_data=True, location=f"{path.stem}.data")
    return path


def measure(model: Path, folder: Path) -> dict:
    run = run_tenset(folder, "tune", "--network", model, "--output", "model.so")
    (folder / "model.so").unlink()
    return run._asdict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    results = Results(folder)
    print("| model | weights | command | peak | over the weights |\n|---|--:|--:|--:|--:|")
    for model in (
        onnx_file("bert_large", folder),
        perceptron(folder, 4, 8192),
        onnx_file("bert_medium", folder),
    ):
        run = results.get(model.stem, partial(measure, model, folder))
        size = sum(
            file.stat().st_size for file in (model, model.with_suffix(".data")) if file.exists()
        )
        peak = run["memory_bytes"]
        cells = f"{size / 1e9:.2f} GB | {run['seconds']:.0f} s | {peak / 1e9:.2f} GB"
        print(f"| {model.stem} | {cells} | {peak / size:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""Build graphs that are deep, wide or long, at one size and at ten times that, with no trials.

Time and memory must grow no faster than the graph. A second run in FOLDER does only the rest.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from commands import Results, run_tenset


def _model(inputs: str, lines: list[str], **constants: object) -> onnx.ModelProto:
    """The last line computes the output."""
    output = lines[-1].split(" = ")[0].split(", ")[-1]
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> g ({inputs}) => ({output}) {{ {" ".join(lines)} }}'
    )
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def nested_functions(count: int) -> onnx.ModelProto:
    return _model("float[1,64] t0", [f"t{n + 1} = Tanh(t{n})" for n in range(count)])


def shared_values(count: int) -> onnx.ModelProto:
    lines = [f"s{n} = Sin(t{n}) t{n + 1} = Add(s{n}, t{n})" for n in range(count)]
    return _model("float[1,64] t0", [*lines, f"y = Neg(t{count})"])


def recurrence(count: int) -> onnx.ModelProto:
    lines = [
        line
        for n in range(count)
        for line in (
            f"g{n} = Gather(x, i{n})",
            f"m{n} = Mul(t{n}, decay)",
            f"t{n + 1} = Add(m{n}, g{n})",
        )
    ]
    steps = {f"i{n}": np.int64(n) for n in range(count)}
    return _model(f"float[{count},8] x, float[8] t0", lines, decay=np.float32(0.9), **steps)


def many_inputs(count: int) -> onnx.ModelProto:
    names = [f"x{n}" for n in range(count)]
    lines = [f"c = Concat<axis=1>({', '.join(names)})", "y = MatMul(c, w)"]
    inputs = ", ".join(f"float[2,4] {name}" for name in names)
    return _model(inputs, lines, w=np.ones((4 * count, 8), np.float32))


def shuffles(count: int) -> onnx.ModelProto:
    lines = [
        line
        for n in range(count)
        for line in (
            f"a{n} = Reshape(t{n}, s{n % 3})",
            f"b{n} = Transpose(a{n})",
            f"t{n + 1} = Reshape(b{n}, flat)",
        )
    ]
    return _model("float[210] t0", lines, s0=[6, 35], s1=[10, 21], s2=[14, 15], flat=[210])


def top_k(length: int) -> onnx.ModelProto:
    return _model(f"float[1,{length}] x", ["values, y = TopK(x, k)"], k=[50])


def running_sum(length: int) -> onnx.ModelProto:
    return _model(f"float[1,{length}] x", ["y = CumSum(x, axis)"], axis=np.int64(1))


SIZES = {
    nested_functions: 12,
    shared_values: 50,
    recurrence: 512,
    many_inputs: 600,
    shuffles: 30,
    top_k: 150_000,
    running_sum: 160_000,
}


def measure(model: onnx.ModelProto, folder: Path) -> dict:
    onnx.save(model, folder / "model.onnx")
    flags = "--network", "model.onnx", "--n-trials", 0, "--output", "model.so"
    return run_tenset(folder, "tune", *flags)._asdict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    results = Results(folder)
    print(
        "| graph | size | command | memory | over ONNX Runtime's | at ten times | memory | over it |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for make, size in SIZES.items():
        cells = [make.__name__.replace("_", " "), f"{size:,}"]
        for count in (size, 10 * size):
            run = results.get(f"{make.__name__} {count}", partial(measure, make(count), folder))
            ratio = run["result"]["latency_ms"] / run["result"]["onnxruntime_latency_ms"]
            cells += (
                f"{run['seconds']:.0f} s",
                f"{run['memory_bytes'] / 1e9:.1f} GB",
                f"{ratio:.2f}",
            )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""ONNX graphs that are deep, wide or long, each of any size."""

import numpy as np
import onnx


def _model(inputs: str, lines: list[str], **constants: object) -> onnx.ModelProto:
    """The last line computes the output."""
    output = lines[-1].split(" = ")[0].split(", ")[-1]
    graph = f"g ({inputs}) => ({output}) {{ {' '.join(lines)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {graph}')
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


def shuffled_maps(count: int) -> onnx.ModelProto:
    lines = [
        f"a{n} = Reshape(t{n}, s{n % 3}) b{n} = Transpose(a{n}) c{n} = Reshape(b{n}, flat) "
        f"t{n + 1} = Sub(t0, c{n})"
        for n in range(count)
    ]
    lines.append(f"y = Neg(t{count})")
    return _model("float[210] t0", lines, s0=[6, 35], s1=[10, 21], s2=[14, 15], flat=[210])


def stacked_norms(count: int) -> onnx.ModelProto:
    lines = [f"t{n + 1} = LayerNormalization(t{n}, gain)" for n in range(count)]
    return _model("float[4,64] t0", lines, gain=np.ones(64, np.float32))


def top_k(length: int) -> onnx.ModelProto:
    return _model(f"float[1,{length}] x", ["values, y = TopK(x, k)"], k=[50])


def running_sum(length: int) -> onnx.ModelProto:
    return _model(f"float[1,{length}] x", ["y = CumSum(x, axis)"], axis=np.int64(1))

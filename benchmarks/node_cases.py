"""Count ONNX's own node cases: right, refused by cause, and wrong.

    python -m benchmarks.node_cases [--compile-every 1] [--list]

Each is imported and run with NumPy. Every n-th is also compiled, on random schedules. Inputs that
must be known at import, such as shapes and axes, become constants.
"""

import argparse
import re
import warnings
from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.network import Network
from tests.compiling import TARGETS, compiled

# Its expected values count cells past the padding; ONNX Runtime's, like ours, do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
_CAUSES = {
    "a sequence or an optional": "not a tensor, and",
    "a type": "and only tensors of",
    "quantized": "is quantized",
    "an old opset": "uses opset",
    "an empty output": "is empty or is not",
    "an operator, or one of its settings": "cannot import",
}
# The cases round each operator's result to a half, also inside a function, and we do not.
_HALF_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}


def cases() -> list[TestCase]:
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def _array(value: object) -> object:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _imported(model: onnx.ModelProto, feeds: dict) -> Network:
    try:
        shapes = {name: x.shape for name, x in feeds.items() if isinstance(x, np.ndarray)}
        return import_network(model, "case", shapes)
    except TensetError as error:
        if "depends on the data" not in str(error):
            raise
        small = [name for name, x in feeds.items() if x.dtype.kind == "i" or x.ndim < 2]
        if not (small := [name for name in small if name != next(iter(feeds))] or small):
            raise
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feeds.pop(n), n) for n in small)
    return _imported(model, feeds)


def _differences(outputs: list[np.ndarray], expected: list) -> Iterator[str]:
    for ours, theirs in zip(outputs, map(_array, expected), strict=True):
        ours = ours.view(theirs.dtype) if theirs.dtype.name == "bfloat16" else ours
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            yield f"{ours.dtype}{list(ours.shape)} for {theirs.dtype}{list(theirs.shape)}"
            continue
        if theirs.dtype.kind in "biu":
            is_right = ours == theirs
        else:
            half, wide = _HALF_TOLERANCES.get(theirs.dtype.name, 0), theirs.astype(float)
            floor = 1e-5 + half * np.abs(wide).max(where=np.isfinite(wide), initial=0) / 4
            is_right = np.isclose(ours.astype(float), wide, half or 1e-3, floor, equal_nan=True)
        if not is_right.all():
            yield f"{ours[~is_right][:3]} for {theirs[~is_right][:3]}"


def verdict(case: TestCase, compiles: bool) -> tuple[str, str]:
    """Its kind, and the details."""
    inputs, expected = case.data_sets[0]
    feeds = {v.name: _array(x) for v, x in zip(case.model.graph.input, inputs, strict=False)}
    try:
        network = _imported(case.model, feeds)
    except TensetError as error:
        causes = (cause for cause, mark in _CAUSES.items() if re.search(mark, str(error)))
        return f"refused: {next(causes, 'something else')}", str(error)
    arrays = [feeds[port.name].view(port.storage) for port in network.inputs]
    runs = [interpret(network, arrays)]
    runs += [compiled(network, max(TARGETS))(arrays)] if compiles else []
    if found := [each for outputs in runs for each in _differences(outputs, expected)]:
        return "disputed" if case.name == DISPUTED else "wrong", found[0]
    return "right", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-every", type=int, default=0, metavar="N")
    parser.add_argument("--list", action="store_true", help="print each case")
    arguments, counts = parser.parse_args(), Counter[str]()
    for number, case in enumerate(cases()):
        every = arguments.compile_every
        kind, details = verdict(case, bool(every) and number % every == 0)
        counts[kind] += 1
        if arguments.list or kind == "wrong":
            print(f"{case.name}: {kind}: {details}", flush=True)
    for kind, count in [*counts.most_common(), ("in all", counts.total())]:
        print(f"{count:>6,}  {kind}")
    raise SystemExit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()

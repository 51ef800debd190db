"""Count ONNX's own node cases: right, refused by cause, and wrong.

    python -m benchmarks.node_cases [--compile-every 1] [--only REGEX] [--list]

Each model is imported unchanged and run with NumPy. Every n-th is also compiled, on random
schedules. The share is of the cases with numeric tensors that ONNX Runtime passes.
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
from tenset.frontend.onnx_runtime import open_session
from tests.compiling import TARGETS, compiled

# Its expected values count cells past the padding; ONNX Runtime's, like ours, do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
_RANDOM = "bernoulli|training_dropout(?!_zero)"  # these expect the numbers of NumPy's generator
_CAUSES = {
    "a sequence or an optional as a port": "not a tensor",
    "a type": "and only tensors of",
    "an old opset": "uses opset",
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


def _feeds(case: TestCase) -> dict:
    pairs = zip(case.model.graph.input, case.data_sets[0][0], strict=False)
    return {port.name: _array(value) for port, value in pairs}


def _differences(outputs: list[np.ndarray], case: TestCase) -> Iterator[str]:
    for ours, theirs in zip(outputs, map(_array, case.data_sets[0][1]), strict=True):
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


def is_counted(case: TestCase) -> bool:
    """Whether its ports are numeric tensors, and ONNX Runtime passes it."""
    ports = (*case.model.graph.input, *case.model.graph.output)
    if any(port.type.tensor_type.elem_type in (0, onnx.TensorProto.STRING) for port in ports):
        return False
    try:
        outputs = open_session(case.model, 1).run(None, _feeds(case))
        return not any(_differences(outputs, case))
    except Exception:  # it has a class of its own for each status
        return False


def verdict(case: TestCase, compiles: bool) -> tuple[str, str]:
    """Its kind, and the details."""
    feeds = _feeds(case)
    try:
        network = import_network(case.model, "case")
        arrays = [feeds[port.name].view(port.storage) for port in network.inputs]
        runs = [interpret(network, arrays)]
        runs += [compiled(network, max(TARGETS), 0, arrays)(arrays)] if compiles else []
    except TensetError as error:
        causes = (cause for cause, mark in _CAUSES.items() if mark in str(error))
        return f"refused: {next(causes, 'something else')}", str(error)
    if not (found := [each for outputs in runs for each in _differences(outputs, case)]):
        return "right", ""
    if re.search(_RANDOM, case.name):
        return "other random numbers", found[0]
    return "disputed" if case.name == DISPUTED else "wrong", found[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-every", type=int, default=0, metavar="N")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the cases' names")
    parser.add_argument("--list", action="store_true", help="print each case that is not right")
    arguments, counted, others = parser.parse_args(), Counter[str](), Counter[str]()
    for number, case in enumerate(c for c in cases() if re.search(arguments.only, c.name)):
        every, counts = arguments.compile_every, counted if is_counted(case) else others
        kind, details = verdict(case, bool(every) and number % every == 0)
        counts[kind] += 1
        if kind == "wrong" or (arguments.list and kind != "right"):
            aside = "" if counts is counted else " (not counted)"
            print(f"{case.name}{aside}: {kind}: {details}", flush=True)
    print("counted  others")
    for kind, _ in (counted + others).most_common():
        print(f"{counted[kind]:>7,} {others[kind]:>7,}  {kind}")
    print(f"{counted.total():>7,} {others.total():>7,}  in all")
    print(f"{counted['right'] / max(counted.total(), 1):.1%} of the counted cases pass")
    raise SystemExit(bool(counted["wrong"] + others["wrong"]))


if __name__ == "__main__":
    main()

"""Hold random quantized graphs to the reference, bit for bit, in each CPU's form.

    python -m fuzz.quantized --seconds 3600 --first-seed 1000 [--compile-every 10]

Each graph is imported with fixed sizes, and with open ones, at which it runs several times.
"""

import argparse
import itertools
import time
import traceback
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx

from fuzz.quantized_graphs import QuantizedGraph
from tenset.backend.dots import FEATURES, dots_with
from tenset.backend.targets import dots_of
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.node_by_node import NodeByNode
from tenset.frontend.onnx_runtime import open_session
from tests.compiling import TARGETS, compiled

_FORMS = {dots_with([feature]): feature for feature in ("no dot product", *FEATURES)}
_RUNS = 4  # of a graph with open sizes


def faults(seed: int, compiles: bool = False) -> Iterator[str]:
    graph, random = QuantizedGraph(seed), np.random.default_rng(seed)
    shape = graph.input.shape
    axes = [axis for axis in range(len(shape)) if not axis or random.random() < 0.6]
    others = (
        [random.choice([1, 2, 7, n, n]) if axis in axes else n for axis, n in enumerate(shape)]
        for _ in range(_RUNS - 1)
    )
    resized = [graph.new_input(each, graph.input.dtype.name) for each in others]
    for model, inputs in ((graph.model(), []), (graph.model(axes), resized)):
        cases = [(x, y) for x in (graph.input, *inputs) if (y := _expected(model, x))]
        imported = partial(import_network, model, f"seed {seed}")
        runners = {name: partial(interpret, imported(dots=dots)) for dots, name in _FORMS.items()}
        for lanes, target in TARGETS.items() if compiles else ():
            network = imported(dots=dots_of(target))
            runners[f"{lanes} lanes"] = compiled(network, lanes, seed, [graph.input])
        for (what, run), (x, expected) in itertools.product(runners.items(), cases):
            where = f"seed {seed}, {what}, {'open' if inputs else 'fixed'} at {list(x.shape)}"
            try:
                yield from (f"{where}: {each}" for each in _wrong(model, run([x]), expected))
            except TensetError as error:
                yield f"{where}: {error}"


def _expected(model: onnx.ModelProto, x: np.ndarray) -> list[np.ndarray]:
    """Nothing, for a shape that does not fit. ONNX Runtime's own sums may saturate."""
    try:
        open_session(model, 1, False).run(None, {"x": x})
    except Exception:  # it has a class of its own for each status
        return []
    return NodeByNode(model)({"x": x})


def _wrong(model: onnx.ModelProto, outputs: list[np.ndarray], expected: list) -> Iterator[str]:
    for port, ours, theirs in zip(model.graph.output, outputs, expected, strict=True):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            yield f"{port.name} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
        elif (mask := ours != theirs).any():
            yield f"{port.name} has {ours[mask][:3]}, not {theirs[mask][:3]}, in {mask.mean():.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--compile-every", type=int, default=0, metavar="N")
    arguments = parser.parse_args()
    end, failed, every = time.monotonic() + arguments.seconds, 0, arguments.compile_every
    for count, seed in enumerate(itertools.count(arguments.first_seed), 1):
        try:
            found = list(faults(seed, bool(every) and seed % every == 0))
        except Exception:
            found = [f"seed {seed}: {traceback.format_exc(-3)}"]
        if found:
            failed += 1
            nodes = (onnx.printer.to_text(node).rstrip() for node in QuantizedGraph(seed).nodes)
            print(*found[:3], *nodes, "", sep="\n", flush=True)
        if time.monotonic() > end:
            print(f"{count:,} graphs; {failed} failed")
            raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()

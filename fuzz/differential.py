"""Compile random graphs with random schedules, and hold each element to ONNX Runtime's.

    python -m fuzz.differential --seconds 3600 --first-seed 1000 [--all-types] [--open-sizes]

A seed gives the same graph, values and schedules every time. The tests run the first few hundred.
With --open-sizes, one import of each graph runs at several sizes, 0 and 1 among them.
"""

import argparse
import itertools
import time
import traceback
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx

from fuzz.envelope import wrong_elements
from fuzz.open_sizes import opened, resized, with_inputs
from fuzz.random_graphs import RandomGraph
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tests.compiling import TARGETS, compiled

_COPIES, _MORE_COPIES = 3, 60  # a few may all miss the side of a threshold that we land on
_RUNS = 6  # of a graph with open sizes


def faults(seed: int, all_types: bool = False) -> Iterator[str]:
    graph = RandomGraph(seed, all_types)
    network = import_network(graph.model(), f"seed {seed}")
    inputs = [graph.typed(port.name).view(port.storage) for port in network.inputs]
    runs = {"the import": interpret(network, inputs)}
    for lanes in TARGETS:
        runs[f"{lanes} lanes"] = compiled(network, lanes, seed, inputs)(inputs)
    for what, outputs in runs.items():
        yield from _wrong(graph, outputs, f"seed {seed}, {what}")


def open_faults(seed: int, all_types: bool = False, compiles: bool = True) -> Iterator[str]:
    """What ONNX Runtime refuses may run or be refused. All else must give its answer."""
    graph, random = RandomGraph(seed, all_types), np.random.default_rng(seed)
    network = import_network(model := opened(graph, random), f"seed {seed}")
    runners = {"the import": partial(interpret, network)}
    sample = [graph.typed(port.name).view(port.storage) for port in network.inputs]
    for lanes in TARGETS if compiles else ():
        runners[f"{lanes} lanes"] = compiled(network, lanes, seed, sample)
    for inputs in [{}, *(resized(graph, model, random) for _ in range(_RUNS - 1))]:
        expected = with_inputs(graph, inputs) if inputs else graph
        given = graph.values | inputs
        arrays = [graph.narrowed(given[port.name]).view(port.storage) for port in network.inputs]
        for what, run in runners.items():
            where = f"seed {seed}, {what}, at {[list(array.shape) for array in arrays]}"
            try:
                outputs = run(arrays)
            except TensetError as error:
                yield from [f"{where}: {error}"] if expected else ()
            else:
                yield from _wrong(expected, outputs, where) if expected else ()


def _wrong(graph: RandomGraph, outputs: list[np.ndarray], where: str) -> Iterator[str]:
    shapes = [graph.values[name].shape for name in graph.outputs]
    if (own := [each.shape for each in outputs]) != shapes:
        yield f"{where}: the shapes are {own}, not {shapes}"
        return
    for copies in (0, _COPIES, _MORE_COPIES):
        if not any(map(np.any, masks := wrong_elements(graph, outputs, copies))):
            break
    for name, ours, mask in zip(graph.outputs, outputs, masks, strict=True):
        if mask.any():
            right, at = graph.values[name][mask][:3], np.argwhere(mask)[:1].tolist()
            yield f"{where}: {name} has {ours[mask][:3]}, not {right}, at {at}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--all-types", action="store_true", help="not only 32 and 64 bits")
    parser.add_argument("--open-sizes", action="store_true", help="each graph at several sizes")
    arguments = parser.parse_args()
    check = open_faults if arguments.open_sizes else faults
    end, failed = time.monotonic() + arguments.seconds, 0
    for count, seed in enumerate(itertools.count(arguments.first_seed), 1):
        try:
            found = list(check(seed, arguments.all_types))
        except Exception:
            found = [f"seed {seed}: {traceback.format_exc(-3)}"]
        if found:
            failed += 1
            graph = RandomGraph(seed, arguments.all_types)
            print(
                *found,
                *(onnx.printer.to_text(node).rstrip() for node in graph.nodes),
                f"opset {graph.opset}, from {graph.typed(next(iter(graph.values))).dtype}\n",
                sep="\n",
                flush=True,
            )
        if time.monotonic() > end:
            print(f"{count:,} graphs, at {list(TARGETS)} lanes; {failed} failed")
            raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()

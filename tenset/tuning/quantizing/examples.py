"""The inputs that calibrate, and those on which the cost is measured."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx

from tenset.errors import TensetError
from tenset.frontend.builder import Builder
from tenset.frontend.importer import import_network
from tenset.frontend.ports import fixed_values, input_ports
from tenset.measure.random_inputs import follows_sizes
from tenset.measure.reference import (
    as_one_line,
    example_inputs,
    given_inputs,
    random_input,
    source_of,
    spread,
)
from tenset.measure.samples import Sample, Sampler
from tenset.program.dtype import DType
from tenset.runtime.ports import Port
from tenset.tuning.options import Options

T = TypeVar("T")
Feed = Mapping[str, np.ndarray]  # all of a model's inputs, by name
_MOST_CALIBRATING, _MOST_MEASURED = 256, 64
_HOLD_OUT_EVERY = 5
_RANDOM_EXAMPLES = 10


@dataclass(frozen=True)
class Examples:
    """Files are read as they are needed, since there may be hundreds."""

    given: Sequence[Path | Feed]
    ports: Sequence[Port]
    fixed: Feed  # by --input-value
    is_random: bool = False

    def __len__(self) -> int:
        return len(self.given)

    def map(self, run: Callable[[Feed], T]) -> Iterator[T]:
        """An error names the example."""
        for example in self.given:
            arrays = given_inputs(self.ports, example, self.fixed)
            feed = {port.name: x for port, x in zip(self.ports, arrays, strict=True)}
            source = "a random input" if self.is_random else source_of(example)
            with as_one_line(f"{source}: ONNX Runtime cannot run the model on it"):
                result = run({**feed, **self.fixed})
            yield result

    def at_most(self, count: int = _MOST_MEASURED) -> "Examples":
        return replace(self, given=spread(self.given, count))

    def divided(self) -> tuple["Examples", "Examples"]:
        """Those that calibrate, and those that are held out. One example leaves none for that."""
        positions = range(len(self))
        held = positions[_HOLD_OUT_EVERY - 1 :: _HOLD_OUT_EVERY] or positions[1:][-1:]
        rest = replace(self, given=[self.given[at] for at in positions if at not in held])
        held_out = replace(self, given=[self.given[at] for at in held])
        return rest.at_most(_MOST_CALIBRATING), held_out.at_most()


def examples_for(
    model: onnx.ModelProto, source: str, options: Options, run: Callable[[Feed], object]
) -> Examples:
    """The user's, or else random ones that the model can `run`; there may be none of those."""
    graph, shapes = model.graph, (options.input_shape, options.batch_size)
    fixed = fixed_values(graph, source, options.input_value)
    if options.example_input:
        new_symbol = Builder([value.name for value in graph.input]).input_symbol
        ports = input_ports(graph, source, *shapes, fixed, new_symbol)
        return Examples(options.example_input, ports, fixed)
    network = import_network(model, source, *shapes, options.input_value)
    ports, names = network.inputs, [port.name for port in network.inputs]

    def accepts(arrays: Sequence[np.ndarray]) -> bool:
        try:
            run({**dict(zip(names, arrays, strict=True)), **fixed})
        except TensetError:
            return False
        return True

    seeds = range(_RANDOM_EXAMPLES)  # and not --seed, so that a later run makes the same file
    if network.is_fixed:
        drawn = [example_inputs(ports, None, seed, network.index_limits) for seed in seeds]
    else:
        sampler = Sampler(network, accepts)
        samples = sampler.chosen({})
        drawn = [each.inputs for each in samples]
        more = seeds[len(samples) :] if samples else ()
        drawn += [_redrawn(sampler, samples[seed % len(samples)], seed) for seed in more]
    given = [dict(zip(names, arrays, strict=True)) for arrays in drawn if accepts(arrays)]
    return Examples(given, ports, fixed, is_random=True)


def _redrawn(sampler: Sampler, sample: Sample, seed: int) -> list[np.ndarray]:
    """With other data, and the same masks, lengths and settings."""
    generator, arrays = np.random.default_rng([seed, 1, 1]), []
    for port, array in zip(sampler.network.inputs, sample.inputs, strict=True):
        limit = sampler.network.index_limits.get(port.name)
        is_setting = port.name in sampler.deciding or "mask" in port.name.lower()
        if (limit or DType(port.dtype).is_float) and not (is_setting or follows_sizes(port)):
            array = random_input(port._replace(shape=array.shape), generator, limit)
        arrays.append(array)
    return arrays


def digest_of_examples(examples: Sequence[Path | Feed]) -> str:
    """Empty if there are none."""
    digest = hashlib.sha256()
    for example in examples:
        if isinstance(example, Path):
            digest.update(example.read_bytes())
        else:
            for name, array in example.items():
                digest.update(repr(name).encode() + np.asarray(array).tobytes())
    return digest.hexdigest() if examples else ""

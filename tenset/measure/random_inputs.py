"""Random inputs for an open network, whose values may be lengths, positions, shapes or scales."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tenset.measure.reference import random_input
from tenset.program.dtype import BOOL, INT32, INT64, DType
from tenset.runtime.ports import Port

_FEW = 16  # an input with no more elements may be a setting, and not data


@dataclass(frozen=True)
class Hints:
    limits: Mapping[str, int]  # as `Network.index_limits`
    deciding: Collection[str] = ()  # the inputs on whose values sizes or paths depend
    given: Mapping[str, np.ndarray] = field(default_factory=dict)  # kept where the shape fits
    past: int = 0  # the position of the first token
    switches: Collection[str] = ()  # those of `given` that every attempt keeps


def random_inputs(
    ports: Sequence[Port], hints: Hints, attempt: int = 0, seed: int = 0
) -> list[np.ndarray]:
    """The first attempt is the likeliest to suit. The ports' shapes are numbers."""
    generator, arrays = np.random.default_rng([seed, attempt]), []
    for port in ports:
        given, is_kept = hints.given.get(port.name), attempt % 4 < 3 or port.name in hints.switches
        if given is not None and given.shape == port.shape and is_kept:
            arrays.append(given)
        else:
            kinds = _kinds(port, ports, hints, generator)
            at = attempt % len(kinds) if attempt < 3 else generator.integers(len(kinds))
            arrays.append(kinds[at])
    return arrays


def follows_sizes(port: Port) -> bool:
    """Whether its values seem to be lengths or positions."""
    return DType(port.dtype).is_integer and bool(re.search("len|pos", port.name.lower()))


def _kinds(
    port: Port, ports: Sequence[Port], hints: Hints, generator: np.random.Generator
) -> list[np.ndarray]:
    dtype, limit, size = DType(port.dtype), hints.limits.get(port.name), math.prod(port.shape)
    usual, name = random_input(port, generator, limit), port.name.lower()
    is_setting = size <= _FEW and len(port.shape) < 2

    def filled(*kinds: object) -> list[np.ndarray]:
        return [np.array(dtype.to_storage(np.resize(np.array(x), port.shape))) for x in kinds]

    if dtype.is_float:
        if limit:  # it is cast to indices
            return filled(generator.integers(0, min(limit, 256), size))
        if is_setting and port.name in hints.deciding:
            return filled(1.0, 0.5, 2.0, 5.0, 0.0)
        if port.name in hints.deciding and len(port.shape) < 3:  # such as a speaker's embedding
            return [*filled(dtype.from_storage(usual) / 10), usual, *filled(1.0)]
        positive = np.tanh(abs(dtype.from_storage(usual)))
        return [*filled(1.0) * ("mask" in name), usual, *filled(positive)]
    if dtype is BOOL or dtype not in (INT32, INT64):
        return [usual, *filled(1, 0)] if is_setting or dtype is BOOL else [usual, *filled(1)]
    if "mask" in name:  # padding comes last, and a decoder's cache has none
        padded = np.ones(port.shape)
        if len(port.shape) == 2 and port.shape[0] > 1 and not hints.past:
            padded[-1, (port.shape[1] + 1) // 2 :] = 0
        return [*filled(padded, 1), usual]
    if "pos" in name and port.shape:
        positions = (hints.past + np.arange(port.shape[-1])) % (limit or 1 << 30)
        return [*filled(positions), usual]
    if limit or not (is_setting or len(port.shape) == 1):
        return [usual, *filled(1, 0, np.arange(port.shape[-1] if port.shape else 1))]
    data = max((each.shape for each in ports if each is not port), key=len, default=()) or (1,)
    main = next((each.shape for each in ports if len(each.shape) > 1), data)
    lengths = [*main[1:], main[0]]
    flat = [*data[: size - 1], *[1] * (size - 1 - len(data)), math.prod(data[size - 1 :])]
    if re.search("len", name):
        return filled(*lengths, *(each + hints.past for each in lengths), 1, 0)
    first = [8 if re.search("max|limit|count|steps", name) else 3] * (size == 1)  # 1 shows little
    ends = data[-size:] if size else 0
    share = max(data[0] // max(size, 1), 1), max(data[-1] // max(size, 1), 1)
    return filled(*first, 1, np.arange(size), 2, 0, 3, ends, flat, *lengths[:1], *share, -1)

"""How to make inputs that an open library takes, for whoever has its manifest and no network.

`tune` keeps its main sample's shapes and settings there, and says which axes move together.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tenset.errors import TensetError
from tenset.measure.random_inputs import Hints, random_inputs
from tenset.program.dtype import DType
from tenset.runtime.manifest import Manifest
from tenset.runtime.ports import fits

if TYPE_CHECKING:
    from tenset.measure.samples import Sample, Sampler

_MOST_VALUES = 16
_STEP = 1 << 12  # by which an axis is moved, to see how others follow
_USUAL_LENGTH = 64
_MOST_ELEMENTS = 2**31 - 1


def recipe_of(sampler: "Sampler", sample: "Sample") -> dict[str, Any]:
    """Plain JSON. Each of `axes` moves some dimensions: [input, position, factor]."""
    axes, ports = sampler.axes, sampler.network.inputs
    sizes = axes.sizes_in(sample.shapes)

    def moves(leader: int) -> list[list[Any]]:
        moved = axes.values(sizes | {leader: sizes[leader] + _STEP})
        gains = ((x, moved[n] - axes.values(sizes)[n]) for n, x in axes.axes.items())
        return [[x.port.name, x.position, gain / _STEP] for x, gain in gains if gain]

    dtypes = {port.name: DType(port.dtype) for port in ports}
    return {
        "shapes": {
            port.name: list(shape) for port, shape in zip(ports, sample.shapes, strict=True)
        },
        "axes": [
            {"role": role.name.lower(), "moves": moves(n)} for n, role in sampler.roles.items()
        ],
        "values": {
            name: dtypes[name].from_storage(array).tolist()
            for name, array in sampler.settings_of(sample).items()
            if name in sampler.deciding and array.size <= _MOST_VALUES
        },
    }


def _guessed(manifest: Manifest) -> dict[str, Any]:
    """For a library that was made without a sample."""
    shapes: dict[str, list[int]] = {}
    axes: dict[str, dict[str, Any]] = {}
    for port in manifest.inputs:
        for position, (low, high) in enumerate(manifest.ranges[port.name]):
            is_batch = position == 0 and len(port.shape) > 1
            size = min(max(1 if is_batch else _USUAL_LENGTH, low), high)
            if isinstance(label := port.shape[position], str):
                axis = axes.setdefault(label, {"role": "batch" * is_batch, "size": size})
                axis.setdefault("moves", []).append([port.name, position, 1])
                size = axis["size"]
            shapes.setdefault(port.name, []).append(size)
        shapes.setdefault(port.name, [])
    return {"shapes": shapes, "axes": [*axes.values()], "values": {}}


def inputs_for(
    manifest: Manifest, given: Mapping[str, Sequence[int]], batch_size: int | None, seed: int
) -> list[np.ndarray]:
    """Random ones, at the sizes that it was tuned for but where a user says otherwise."""
    recipe = manifest.sample or _guessed(manifest)
    shapes = shapes_for(manifest, given, batch_size)
    ports = [port._replace(shape=shapes[port.name]) for port in manifest.inputs]
    values = {
        port.name: DType(port.dtype).to_storage(np.array(recipe["values"][port.name]))
        for port in ports
        if port.name in recipe["values"]
    }
    pasts = (axis["moves"][0] for axis in recipe["axes"] if axis["role"] == "past")
    past = max((shapes[name][position] for name, position, _ in pasts), default=0)
    return random_inputs(ports, Hints(manifest.index_limits, (), values, past), seed=seed)


def shapes_for(
    manifest: Manifest, given: Mapping[str, Sequence[int]], batch_size: int | None
) -> dict[str, tuple[int, ...]]:
    """By input. In `given`, "" stands for the only one."""
    recipe, given = manifest.sample or _guessed(manifest), _by_name(manifest, given)
    shapes = {name: list(shape) for name, shape in recipe["shapes"].items()}

    def move(axis: Mapping[str, Any], name: str, position: int, factor: float, size: int) -> None:
        change = (size - shapes[name][position]) / factor
        for other, at, its_factor in axis["moves"]:
            shapes[other][at] = max(shapes[other][at] + round(change * its_factor), 0)

    if batch_size is not None:
        batches = [axis for axis in recipe["axes"] if axis["role"] == "batch"]
        for axis in batches:
            name, position, factor = axis["moves"][0]
            move(axis, name, position, factor, batch_size)
        if not batches and [batch_size] not in (shape[:1] for shape in shapes.values()):
            raise TensetError("has no open batch; drop --batch-size, or give --input-shape")
    every = [(axis, *each) for axis in recipe["axes"] for each in axis["moves"] if each[0] in given]
    places = [each[1:3] for each in every]
    # A dimension that is a sum of several comes last, when the others have explained what they can.
    for axis, name, position, factor in sorted(every, key=lambda each: places.count(each[1:3])):
        move(axis, name, position, factor, given[name][position])
    found = {name: tuple(given.get(name, shape)) for name, shape in shapes.items()}
    for name, shape in found.items():
        if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
            raise TensetError(f"input {name!r} would be {list(shape)}; give smaller sizes")
    return found


def _by_name(manifest: Manifest, given: Mapping[str, Sequence[int]]) -> dict[str, Sequence[int]]:
    ports, named = {port.name: port for port in manifest.inputs}, {}
    for name, shape in given.items():
        port = manifest.inputs[0] if not name and len(ports) == 1 else ports.get(name)
        if not port:
            listed = ", ".join(map(repr, ports))
            problem = f"has no input {name!r}" if name else f"has {len(ports)} inputs"
            raise TensetError(f"{problem}; give --input-shape NAME=SHAPE for one of {listed}")
        if not fits(port, tuple(shape)):
            raise TensetError(
                f"input {port.name!r} is {list(port.shape)}, which {list(shape)} does not fit; "
                "change --input-shape"
            )
        named[port.name] = shape
    return named

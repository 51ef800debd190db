"""Products of one input with several weights, such as Q, K and V, as one product with all their
columns. Its readers then read their own columns of the wider result."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.fusion import Group, exact_indices
from tenset.frontend.ledger import Draft
from tenset.frontend.tensor import Window, is_affine
from tenset.program.evaluate import tabulate
from tenset.program.expression import Expression, Load, Operation, rewrite, unwidened
from tenset.program.graph import compute
from tenset.program.index import Index, Variable, flatten
from tenset.program.operators.contraction import contraction_of
from tenset.program.size import is_open
from tenset.system.memory import forget_file_pages


class _Layer(NamedTuple):
    product: Draft
    result: Draft  # the product, or its sum with the bias
    weight: Load
    bias: Load | None


def with_siblings_merged(
    builder: Builder, drafts: Mapping[str, Draft], groups: Sequence[Group], stored: Collection[str]
) -> dict[str, Draft]:
    """Only those that run one after another, so that no result is held for longer than it was."""
    drafts = dict(drafts)
    readers: dict[str, list[str]] = {}
    for draft in (each for group in groups for each in group.members):
        for buffer in dict(draft.reads):
            readers.setdefault(buffer, []).append(draft.buffer)

    def is_free(layer: _Layer) -> bool:
        buffer = layer.result.buffer
        return buffer not in stored and all(_can_read(drafts[x], layer) for x in readers[buffer])

    heavy = (x for x in groups if x.reduction and x.reduction.kind in ("matmul", "window"))
    layers = [layer if (layer := _layer(x, builder)) and is_free(layer) else None for x in heavy]
    merged: dict[str, list[Draft]] = {}  # by the first product, whose place and buffer they take
    for siblings in _runs(layers):
        wide = _merged(builder, siblings)
        starts = accumulate((each.product.stage.shape[1] for each in siblings), initial=0)
        for layer, start in zip(siblings, starts, strict=False):
            for reader in readers[layer.result.buffer]:
                drafts[reader] = _reading(drafts[reader], layer, wide[-1], start)
        merged[siblings[0].product.buffer] = wide
    return {x.buffer: x for draft in drafts.values() for x in merged.get(draft.buffer, [draft])}


def _layer(group: Group, builder: Builder) -> _Layer | None:
    """A product with a weight, and at most a bias. Any other epilogue would cost a pass."""
    product, result = group.members[0], group.members[-1]
    found = contraction_of(product.stage) if product.stage.name == "dense" else None
    if not found or found.is_quantized or found.is_integer or group.members[2:]:
        return None
    stage, others = product.stage, []
    match result.stage.body:
        case _ if result is product:
            pass
        case Operation("add", (Load() as own, other)) if (
            result.stage.shape == stage.shape
            and Window.of(own) == (product.buffer, stage.shape)
            and own.indices == tuple(map(Index.of, result.stage.axes))
            and isinstance(bias := unwidened(other), Load)
            and exact_indices(bias) == [Index.of(result.stage.axes[1])]
        ):
            others = [bias]
        case _:
            return None
    is_constant = all(Window.of(x).buffer in builder.constants for x in (found.second, *others))
    if not is_constant or is_open(stage.shape[1], stage.reduce_axes[0].extent):
        return None
    if any(index.sizes for x in (found.second, *others) for index in exact_indices(x) or ()):
        return None
    return _Layer(product, result, found.second, others[0] if others else None)


def _runs(layers: Sequence[_Layer | None]) -> Iterator[list[_Layer]]:
    def shared(layer: _Layer | None) -> object:
        return layer and (layer.product.reads[0], layer.product.stage.shape[0], layer.weight.dtype)

    for key, run in groupby(layers, shared):
        siblings = [*filter(None, run)]
        if key and siblings[1:]:
            yield siblings


def _row_and_column(load: Load, layer: _Layer) -> tuple[Index, Index]:
    """By the window's own axes if it can be: an index under an `if` may seem to leave its row."""
    indices, shape = exact_indices(load) or [], Window.of(load).shape
    columns = layer.product.stage.shape[1]
    for at in range(len(shape)):
        if math.prod(shape[at:]) == columns:
            return flatten(indices[:at], shape[:at]), flatten(indices[at:], shape[at:])
    return flatten(indices, shape) // columns, flatten(indices, shape) % columns


def _can_read(reader: Draft, layer: _Layer) -> bool:
    own = [load for buffer, load in reader.reads if buffer == layer.result.buffer]
    is_attention = reader.kind == "inner" or reader.stage.name == "batch_matmul"
    return (reader.kind == "map" or is_attention) and all(
        load.dtype == layer.result.stage.dtype
        and exact_indices(load)
        and is_affine(*_row_and_column(load, layer))
        for load in own
    )


def _reading(reader: Draft, layer: _Layer, wide: Draft, start: int) -> Draft:
    window = Window(wide.buffer, wide.stage.shape)

    def moved(load: Load) -> Expression:
        if Window.of(load).buffer != layer.result.buffer:
            return load
        row, column = _row_and_column(load, layer)
        return Load(window.name, (row, column + start), load.dtype)

    assert reader.stage.body
    return replace(reader, stage=replace(reader.stage, body=rewrite(reader.stage.body, {}, moved)))


def _values(builder: Builder, load: Load, axes: Sequence[Variable]) -> np.ndarray:
    array = builder.constants[Window.of(load).buffer]
    values = tabulate(load, axes, {load.tensor: array.reshape(Window.of(load).shape)})
    return np.broadcast_to(values, [axis.extent for axis in axes])


def _merged(builder: Builder, siblings: Sequence[_Layer]) -> list[Draft]:
    first, stage = siblings[0], siblings[0].product.stage
    parts = [
        _values(builder, x.weight, (*x.product.stage.reduce_axes, x.product.stage.axes[1]))
        for x in siblings
    ]
    weight = builder.shared_constant(np.concatenate(parts, 1).view(first.weight.dtype))
    forget_file_pages(*(builder.constants[Window.of(x.weight).buffer] for x in siblings))
    weight, columns = weight.with_unit_axes(), Variable("j", weight.shape[1])
    assert isinstance(stage.body, Operation)
    term = stage.body.operands[0], weight(*map(Index.of, (*stage.reduce_axes, columns)))
    stage = replace(stage, axes=(stage.axes[0], columns), body=replace(stage.body, operands=term))
    product = replace(first.product, stage=stage)
    if not any(each.bias for each in siblings):
        return [product]
    biases = [  # adding -0 changes no number
        x.bias.dtype.from_storage(_values(builder, x.bias, x.result.stage.axes[1:]))
        if x.bias
        else np.full(x.product.stage.shape[1], -0.0)
        for x in siblings
    ]
    bias = builder.shared_constant(np.concatenate(biases).astype(stage.dtype))
    name = Window(buffer := builder.new_buffer(stage.name), stage.shape).name
    total = compute("bias", stage.shape, lambda i, j: Load(name, (i, j), stage.dtype) + bias(j))
    return [replace(product, buffer=buffer), replace(product, stage=total, kind="map")]

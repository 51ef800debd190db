"""Loop and Scan, turn by turn, so that the quantized nodes in their bodies are exact too."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper

Body = Callable[[Sequence[Any]], list[Any]]  # from its inputs to its outputs


def repeated(node: NodeProto, inputs: Sequence[Any], body: Body) -> list[Any] | None:
    """None if it takes no turn, as the types of its results are then not known here."""
    return _loop(inputs, body) if node.op_type == "Loop" else _scan(node, inputs, body)


def _loop(inputs: Sequence[Any], body: Body) -> list[Any] | None:
    count, going, *carried = inputs
    heeds_condition, turns = going is not None, list[list[Any]]()
    going = going if heeds_condition else np.asarray(True)
    while (count is None or len(turns) < count.item()) and (going.all() or not heeds_condition):
        going, *results = body([np.asarray(len(turns), np.int64), going, *carried])
        turns.append(results[len(carried) :])
        carried = results[: len(carried)]
    return [*carried, *map(np.stack, zip(*turns, strict=True))] if turns else None


def _scan(node: NodeProto, inputs: Sequence[Any], body: Body) -> list[Any] | None:
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}

    def option(name: str, at: int) -> int:
        return int(attributes[name][at]) if name in attributes else 0

    states = len(inputs) - attributes["num_scan_inputs"]
    carried, turns = inputs[:states], []
    scanned = [
        np.moveaxis(x, option("scan_input_axes", at), 0)[
            :: -1 if option("scan_input_directions", at) else 1
        ]
        for at, x in enumerate(inputs[states:])
    ]
    for items in zip(*scanned, strict=True):
        results = body([*carried, *(np.asarray(item, order="C") for item in items)])
        carried = results[:states]
        turns.append(results[states:])
    stacked = [
        np.stack(
            items[:: -1 if option("scan_output_directions", at) else 1],
            option("scan_output_axes", at),
        )
        for at, items in enumerate(zip(*turns, strict=True))
    ]
    return [*carried, *stacked] if turns else None

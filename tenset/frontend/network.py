"""An imported network: a sequence of compute graphs, and the buffers that join them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tenset.program.graph import ComputeGraph
from tenset.runtime.ports import Port


@dataclass(frozen=True)
class Node:
    """One kernel call. A buffer is flat memory: graphs may see it in any shape of its size."""

    graph: ComputeGraph  # has one output
    buffers: tuple[str, ...]  # one for each of the graph's arguments
    error: str = ""  # if set, the output is one int32, and any value but 0 ends the run with this
    origins: tuple[str, ...] = ()  # the ONNX nodes that it computes, in order


@dataclass(frozen=True)
class Network:
    """Ports name their buffers. Each other buffer, and each output, is written by one node."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]  # in the order in which they run
    constants: Mapping[str, np.ndarray]  # by buffer; their placeholders have `is_weight`
    # For an integer input that indexes a tensor directly, the number of rows that it may name.
    index_limits: Mapping[str, int] = field(default_factory=dict)

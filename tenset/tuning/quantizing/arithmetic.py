"""How much of a quantized network's arithmetic runs in integers, whoever quantized it."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tenset.frontend.interpret import Interpreter
from tenset.frontend.network import Network, Node
from tenset.program.graph import ComputeGraph
from tenset.program.operators.contraction import contraction_of
from tenset.records.quantization import Arithmetic

_PRODUCTS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def arithmetic_of(network: Network, samples: Sequence[Sequence[np.ndarray]]) -> Arithmetic:
    """It counts the multiply-adds of sums of products; in an open network, those of `samples`."""
    calls: Iterable[tuple[Node, ComputeGraph]] = ((node, node.graph) for node in network.nodes)
    if not network.is_fixed:
        runs = (Interpreter(network, inputs, only_sizes=True) for inputs in samples)
        calls = ((visit.node, visit.graph) for run in runs for visit in run)
    counts: Counter[bool] = Counter()
    by_node: Counter[str] = Counter()
    for node, graph in calls:
        counts.update(own := _multiply_adds(graph))
        if own[False] and not own[True]:
            by_node.update(dict.fromkeys(_products_of(node), own[False]))
    share = counts[True] / counts.total() if counts.total() else None
    return Arithmetic(share, [label for label, _ in by_node.most_common()])


def _multiply_adds(graph: ComputeGraph) -> Counter[bool]:
    """By whether they are of integers. A norm's sum of squares does not count."""
    counts: Counter[bool] = Counter()
    for stage in graph.stages:
        if (found := contraction_of(stage)) and found.first != found.second:
            counts[found.is_integer] += stage.iterations * found.products
    return counts


def _products_of(node: Node) -> Sequence[str]:
    """A kernel's origins include the nodes that were fused around its product."""
    operators = {label: label.rpartition(" (")[2] for label in node.origins}
    products = [label for label in operators if any(x in operators[label] for x in _PRODUCTS)]
    return products or node.origins[-1:]

"""A grouped convolution whose groups are too narrow for a tile, or do not fill whole vectors.

The chain rule keeps a tile in one group. Here its vectors span several, and shuffle their data.
"""

from tenset.program.graph import ComputeGraph
from tenset.program.index import Index, nonlinear_count
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.search.chain import chain_of
from tenset.search.rules.chain import presuming
from tenset.search.sketch import Sketch, lanes_for


def groups_rule(graph: ComputeGraph, machine: Machine) -> Sketch | None:
    product = contraction_of(graph.main_stage)
    if not product or product.is_quantized or not product.group:
        return None
    if product.group % (2 * lanes_for(product.stage, machine)) == 0:
        return None
    if not all(isinstance(x, Index) and not nonlinear_count(x) for x in product.first.indices[:-1]):
        return None  # a window's pixels are one axis, so neighbours would not share their loads
    chain = chain_of(graph)
    return presuming(chain, machine) if chain and len(chain.links) == 1 else None

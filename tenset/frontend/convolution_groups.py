"""Join a depthwise convolution and its pointwise neighbours into one kernel.

A thread can then take a band of rows through all of them, and the tensors between never leave its
cache. Tasks may not depend on the target, so the limits here suit any CPU, and the search decides
whether to make bands.
"""

from collections.abc import Collection, Sequence

from tenset.frontend.fusion import Group
from tenset.frontend.ledger import Draft
from tenset.frontend.tensor import Window
from tenset.program.dtype import FLOAT32
from tenset.program.operators.contraction import Contraction, contraction_of
from tenset.program.size import is_open

_LEAST_BYTES = 512 << 10  # of a tensor between; a smaller one stays in the L2 caches anyway
_MOST_TERMS = 256  # that a pointwise one computes for each of its elements; more hide its traffic
_OVER_WEIGHTS = 4  # times their size, at least: each band reads all of them
_LEAST_FILTERS = 8  # fewer may be better off without register tiles


def joined(
    groups: Sequence[Group], stored: Collection[str], constants: Collection[str]
) -> list[list[Group]]:
    """The groups of each kernel that has several, producers first. A pointwise convolution between
    two depthwise ones joins the first, as no band then repeats a row."""
    products = {group: x for group in groups if (x := _convolution(group, constants))}
    readers: dict[str, list[tuple[Group, Draft, Window]]] = {}
    for group in groups:
        for draft in group.members:
            for buffer, load in draft.reads:
                readers.setdefault(buffer, []).append((group, draft, Window.of(load)))

    following = {}
    for group, product in products.items():
        result = group.members[-1].buffer
        if result not in stored and len(readers.get(result, ())) == 1:
            ((reader, draft, window),) = readers[result]
            is_image = window.shape == product.stage.shape
            is_data = draft is reader.reduction or draft.kind == "pad"
            if is_image and is_data and reader in products and _can_pay(product, products[reader]):
                following[group] = reader

    preceding = {reader: group for group, reader in following.items()}
    kernels, taken = [], set[Group]()
    for group, product in products.items():
        if product.is_depthwise:
            chain = preceding.get(group), group, following.get(group)
            kernels.append([each for each in chain if each and each not in taken])
            taken.update(kernels[-1])
    return [each for each in kernels if each[1:]]


def _convolution(group: Group, constants: Collection[str]) -> Contraction | None:
    """If it is a depthwise or a pointwise one of floats, with constant weights."""
    if not group.reduction or group.reduction.kind != "window":
        return None
    product = contraction_of(group.reduction.stage)
    if not product or {each.dtype for each in product} != {FLOAT32}:
        return None
    if Window.of(product.second).buffer not in constants:
        return None
    is_wide = product.stage.shape[-1] >= _LEAST_FILTERS
    return product if is_wide and (product.is_depthwise or product.is_pointwise) else None


def _can_pay(first: Contraction, second: Contraction) -> bool:
    between = first.stage
    if first.is_depthwise == second.is_depthwise or len(between.axes) != len(second.stage.axes):
        return False
    terms = second.stage.shape[-1] if first.is_depthwise else between.reduce_axes[-1].extent
    weight_bytes = terms * between.shape[-1] * between.dtype.itemsize
    least_bytes = max(_LEAST_BYTES, _OVER_WEIGHTS * weight_bytes)
    return terms <= _MOST_TERMS and (is_open(between.size) or between.nbytes >= least_bytes)

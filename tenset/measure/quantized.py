"""The check of a quantized network whose outputs are not ONNX Runtime's: docs/quantized-check.md.

The exact reference follows the import (`following`), and the import follows the compiled kernels
(`lockstep`). Where either cannot, the outputs are held to what flips can do (`flips`).
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tenset.backend.executable import Executable
from tenset.errors import TensetError
from tenset.frontend.exact.arithmetic import Shift, no_shift
from tenset.frontend.network import Network
from tenset.frontend.node_by_node import NodeByNode
from tenset.measure.check import EXACT, Check, Comparison
from tenset.measure.flips import MARGIN, are_flips, noise_of, shifts
from tenset.measure.following import Followed, Follower
from tenset.measure.lockstep import first_wrong_kernel
from tenset.measure.rounding import random_outputs
from tenset.runtime.library import Library

# In a hurry, whatever flips did at other sizes: on average, and of the largest output.
_MOST_NOISE, _MOST_ERROR = 0.2, 0.5
_SEE = "(docs/quantized-check.md)"


class Wrong(NamedTuple):
    error: float
    node: str  # empty if none is known


def check_quantized(
    check: Check,
    network: Network,
    outputs: Sequence[np.ndarray],
    compiled: Executable | Library | None,
    first: Comparison,
) -> Comparison | Wrong:
    """`first` is with `check.expected`. Raises NoReference."""
    if not (check.follower and check.follower.network is network):
        check.follower = Follower(check.source, network)
    follower, noise = check.follower, noise_of(outputs, check.expected)
    names, random = [port.name for port in network.outputs], random_outputs(network)
    is_usual = noise <= min(MARGIN * follower.noise, _MOST_NOISE)
    if check.is_hurried and is_usual and not random and (first.error or 0) <= _MOST_ERROR:
        return first._replace(
            error=None,
            tolerance=math.inf,
            caveat=f"To save time, some untuned sizes were held only to {MARGIN} times what flips "
            "did at the others",
        )
    try:
        followed = follower.follow(check.feed, bool(random))
    except TensetError:  # inner values can be too many, or too large, to be outputs
        followed = None
    if followed and followed.wrong and not followed.has_gaps:
        return Wrong(followed.error, followed.wrong)
    if followed and not followed.wrong:
        error, tolerance = check.judge(outputs, followed.expected, names, random)
        if is_stepwise := bool(compiled and (error > tolerance or random)):
            assert compiled
            inputs = [*check.inputs.values()]
            if stray := first_wrong_kernel(network, inputs, compiled, may_flip=True):
                return Wrong(*stray)
        if is_stepwise or error <= tolerance:
            follower.noise = max(follower.noise, noise if noise <= _MOST_NOISE else 0)
            return first._replace(
                error=max(followed.error, error if error <= tolerance else 0),
                reference=EXACT + (" step by step" if is_stepwise else " with the same flips"),
                tolerance=math.inf,
                excuse=_excuse(first, followed, is_stepwise),
            )
    found = within_flips(check, outputs, names, random)
    return Wrong(found.error or 0, "") if found.fails else found


def _excuse(first: Comparison, followed: Followed, is_stepwise: bool) -> str:
    error = first.error or 0
    how = f"by {error:.1e} of the largest value" if math.isfinite(error) else "in shape or in NaNs"
    why = (
        f"The outputs differ from {first.reference} {how}, which flipped roundings or its inexact "
        "sums can cause"
        if first.fails
        else "The outputs are random"
    )
    flips = f", of which {followed.flips:,} in {followed.roundings:,} flipped"
    return (
        f"{why}. So {EXACT} followed the import through "
        + ("every node" if followed.is_dense else "its roundings" + flips * bool(followed.flips))
        + ", and the import followed each kernel" * is_stepwise
        + f" {_SEE}"
    )


def within_flips(
    check: Check, outputs: Sequence[np.ndarray], names: Sequence[str], random: Collection[str] = ()
) -> Comparison:
    """By the outputs alone, against the exact reference. Raises NoReference."""
    reference = NodeByNode(check.source.load())

    def run(shift: Shift) -> list[np.ndarray]:
        reference.runner.shift = shift
        return reference(check.feed)

    exact = run(no_shift)
    found = check.comparison(outputs, exact, names, random, EXACT)
    if random:
        error = found.error if len(random) < len(names) else None
        found = found._replace(error=error, unchecked=sorted(random), cause="has random numbers")
    if not found.fails:
        return found
    off = [
        at
        for at, name in enumerate(names)
        if check.comparison([outputs[at]], [exact[at]], [name], random, EXACT).fails
    ]

    def chosen(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A bfloat16 may come as its bits."""
        return [arrays[at].view(exact[at].dtype) for at in off]

    if not are_flips(chosen(outputs), chosen(exact), map(chosen, map(run, shifts()))):
        return found
    if not math.isfinite(found.error or 0):
        cause = "changes its shape or its NaNs with each flip"
        return found._replace(error=None, unchecked=[names[at] for at in off], cause=cause)
    return found._replace(
        tolerance=math.inf,
        excuse="Flipped roundings move the exact outputs about as far, so the outputs were held "
        f"only to {MARGIN} times that {_SEE}",
    )

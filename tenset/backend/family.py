"""The kernels that serve one compute graph at all of its sizes, and how a call picks one.

Every size here is in terms of the graph's parameters.
"""

from typing import NamedTuple

from tenset.backend.compiled import CompiledKernel


class Version(NamedTuple):
    """Its kernel takes one more argument, last: the parameters, as an array of int64. Its scratch
    may have an open size."""

    compiled: CompiledKernel
    condition: int = 1  # without which it would be wrong
    tuned_at: tuple[int, ...] = ()  # the family's `extents` then; none for a last resort


class Family(NamedTuple):
    """Of the versions whose condition holds, a call takes the one that was tuned nearest: with the
    least product over the extents of max(a / b, b / a). The last version has no condition."""

    name: str  # its task's
    versions: tuple[Version, ...]
    extents: tuple[int, ...] = ()
    is_parallel: int = 1  # where it fails, there is too little work to share among threads

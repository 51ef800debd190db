"""A stage's plan: its loops, how they derive from its axes, and its place."""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from tenset.errors import ProgramError
from tenset.program.graph import Stage, label
from tenset.program.size import ceil_divide, is_open
from tenset.program.steps import BINDINGS, MAX_EXTENT, MAX_ITERATORS, Annotation, Placement, Scope


@dataclass(eq=False)
class Iterator:
    name: str
    axis_name: str  # what Ansor calls the axis if an rfactor makes one of this loop
    reduces: bool
    refolds: int = 0  # how often it comes from a split of a fused loop
    annotation: int = Annotation.NONE
    pragmas: dict[str, int] = field(default_factory=dict)


class Split(NamedTuple):
    whole: Iterator
    outer: Iterator
    inner: Iterator
    length: int
    length_is_inner: bool

    def extents(self, whole: int, bound: Set[Iterator]) -> tuple[int, int]:
        """Threads keep their number, though some may idle: a block's stages must agree on it."""
        is_bound = (self.inner if self.length_is_inner else self.outer) in bound
        given = self.length if is_bound or is_open(whole) else min(self.length, whole)
        other = ceil_divide(whole, given)
        return (other, given) if self.length_is_inner else (given, other)


class Fuse(NamedTuple):
    parts: tuple[Iterator, ...]
    fused: Iterator


class Plan:
    def __init__(self, stage: Stage, scope: Scope | None = None) -> None:
        self.stage = stage
        self.scope = scope  # if a step named one
        self.name = label(stage.name)
        axes = stage.axes + stage.reduce_axes if stage.body else ()
        self.roots = [
            Iterator(label(axis.name), label(axis.name), axis in stage.reduce_axes) for axis in axes
        ]
        self.loops = list(self.roots)
        self.relations: list[Split | Fuse] = []
        self.placement = Placement.ROOT
        self.attached_to: Iterator | None = None
        self.auto_unroll = 0
        self.iterators = len(self.roots)

    def add_iterators(self, count: int) -> None:
        self.iterators += count
        if self.iterators > MAX_ITERATORS:
            raise ValueError(f"a stage has at most {MAX_ITERATORS} loops, past and present")

    def bound_iterators(self) -> set[Iterator]:
        """The loops that are bound on a GPU, and all that they derive from."""
        bound = {loop for loop in self.loops if loop.annotation in BINDINGS}
        for relation in reversed(self.relations) if bound else ():
            if isinstance(relation, Fuse):
                bound.update(relation.parts if relation.fused in bound else ())
            elif relation.outer in bound or relation.inner in bound:
                bound.add(relation.whole)
        return bound

    def extents(self, shape: tuple[int, ...]) -> dict[Iterator, int]:
        """Of every iterator, when the stage computes a region of this shape."""
        sizes = shape + tuple(axis.extent for axis in self.stage.reduce_axes)
        extents = dict(zip(self.roots, sizes, strict=True))
        bound = self.bound_iterators()
        for relation in self.relations:
            if isinstance(relation, Split):
                pair = relation.extents(extents[relation.whole], bound)
                extents[relation.outer], extents[relation.inner] = pair
            else:
                extents[relation.fused] = math.prod(extents[part] for part in relation.parts)
        if any(not is_open(each) and each > MAX_EXTENT for each in extents.values()):
            raise ProgramError(f"{self.name} has a loop of over 2**48 iterations")
        return extents

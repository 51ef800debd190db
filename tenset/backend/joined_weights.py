"""The weights of all builds in one library. Those that two builds pack alike are stored once."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tenset.backend.executable import Executable, Place
from tenset.backend.storage import aligned
from tenset.backend.weights_segment import CHECKSUM_BYTES, Span

_PAGE_BYTES = 64 << 10  # the largest that Linux has; no page is in two spans

Content = tuple[bytes, int]  # a digest, and the bytes with their padding


@dataclass(frozen=True)
class JoinedWeights:
    """What the same builds read is one span, so a process touches no other build's pages."""

    builds: Sequence[Executable]  # whose kernels read the weights where they are now
    readers: Mapping[Span, frozenset[int]]  # by rising offset; the numbers of builds
    weights: Iterable[tuple[int, np.ndarray]]  # for one pass

    @property
    def size_bytes(self) -> int:
        return max(span.offset + span.size_bytes for span in self.readers)


def join_weights(builds: Sequence[Executable]) -> JoinedWeights:
    """With several builds, each weight is packed twice, so that none has to be held."""
    if len(builds) == 1:
        whole = Span(0, aligned(builds[0].weights_bytes))
        return JoinedWeights(builds, {whole: frozenset({0})}, builds[0].weights)
    contents = [_contents_of(build) for build in builds]
    groups: dict[frozenset[int], list[Content]] = defaultdict(list)
    owned = [set(each.values()) for each in contents]
    for content in dict.fromkeys(x for each in contents for x in each.values()):
        groups[frozenset(n for n, own in enumerate(owned) if content in own)].append(content)
    offsets, readers, end = {}, {}, 0
    for group, members in (groups or {frozenset(): []}).items():
        start = end = end + -end % _PAGE_BYTES
        for content in members:
            offsets[content], end = end, end + content[1]
        readers[Span(start, end - start)], end = group, end + CHECKSUM_BYTES
    moves = [{old: offsets[content] for old, content in each.items()} for each in contents]
    return JoinedWeights([*map(_moved, builds, moves)], readers, _each_once(builds, moves))


def _contents_of(build: Executable) -> dict[int, Content]:
    """By offset, for all that are not empty."""
    digests = {
        offset: hashlib.sha256(array.ravel().view(np.uint8).data).digest()
        for offset, array in build.weights
        if array.size
    }
    ends = [*digests, aligned(build.weights_bytes)][1:]
    return {at: (digests[at], end - at) for at, end in zip(digests, ends, strict=True)}


def _moved(build: Executable, moves: Mapping[int, int]) -> Executable:
    """An empty weight may lie anywhere."""
    if script := build.script:
        offsets = tuple(moves.get(offset, 0) for offset in script.weight_offsets)
        return replace(build, script=replace(script, weight_offsets=offsets))

    def moved(place: Place) -> Place:
        return place._replace(at=moves.get(place.at, 0)) if place.area == "weights" else place

    calls = (replace(call, places=tuple(map(moved, call.places))) for call in build.calls)
    return replace(build, calls=tuple(calls))


def _each_once(
    builds: Sequence[Executable], moves: Sequence[Mapping[int, int]]
) -> Iterator[tuple[int, np.ndarray]]:
    written = set()
    for build, own in zip(builds, moves, strict=True):
        for offset, array in build.weights:
            if array.size and own[offset] not in written:
                written.add(own[offset])
                yield own[offset], array

"""Choose the programs worth measuring: evolve candidates under a score, then pick varied ones."""

import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tenset.program.task import Program
from tenset.search.space import Candidate, Space

Score = Callable[[Sequence[Program]], np.ndarray]  # higher is better; NaN rules a program out

_SAMPLES, _GENERATIONS, _CHILDREN, _PARENTS, _KEPT = 512, 3, 256, 32, 512
# A score is a little less telling each time that a program's sketch, or its tile too, is picked.
_SAME_SKETCH, _SAME_TILE = 0.98, 0.97


class Proposal(NamedTuple):
    candidate: Candidate
    score: float


def _sketch(candidate: Candidate) -> Hashable:
    return candidate.choices.get("sketch"), candidate.choices.get("banded")


def _tile(candidate: Candidate) -> Hashable:
    return _sketch(candidate), candidate.choices.get("tile")


class Evolution:
    def __init__(
        self, space: Space, score: Score, seed: int, measured: Iterable[Program] = ()
    ) -> None:
        self._space, self._score, self._random = space, score, random.Random(seed)
        self._taken = {program.frozen() for program in measured}
        self._pool: dict[Program, Proposal] = {}
        self._results: list[tuple[float, Proposal]] = []
        self._picks: Counter[Hashable] = Counter()

    def exclude(self, programs: Iterable[Program]) -> None:
        """Call it before the first proposal."""
        self._taken.update(programs)

    def observe(self, proposal: Proposal, latency_seconds: float) -> None:
        if math.isfinite(latency_seconds) and proposal.candidate.choices:  # or it cannot breed
            self._results.append((latency_seconds, proposal))
            self._results.sort(key=lambda result: result[0])

    def propose(self, count: int, rescore: bool = False, effort: float = 1) -> list[Proposal]:
        """Fewer than `count` only when the space runs out. `rescore` says that scores changed."""
        if rescore:
            known, self._pool = self._pool, {}
            self._add(proposal.candidate for proposal in known.values())
        effort *= max(count / 16, 0.25 if self._pool else 1)
        self._add(self._space.sample() for _ in range(int(_SAMPLES * effort) + count))
        for _ in range(_GENERATIONS):
            self._breed(self._varied(_PARENTS, Counter()), int(_CHILDREN * effort))
        # Half of the picks stay near what ran fastest, wherever the model would rather go.
        fastest = [proposal for _, proposal in self._results[:2]]
        near = self._breed(fastest, 32 * count)
        picks = self._take(sorted(near, key=lambda proposal: -proposal.score)[: count // 2])
        picks += self._take(self._varied(count - len(picks), self._picks))
        best = sorted(self._pool.values(), key=lambda proposal: -proposal.score)[:_KEPT]
        self._pool = {proposal.candidate.program: proposal for proposal in best}
        return picks

    def _add(self, candidates: Iterable[Candidate]) -> list[Proposal]:
        """Score the new ones; return all that are open to being picked."""
        distinct = {each.program: each for each in candidates if each.program not in self._taken}
        new = [each for program, each in distinct.items() if program not in self._pool]
        scores = self._score([each.program for each in new]).tolist() if new else []
        for candidate, score in zip(new, scores, strict=True):
            if not math.isnan(score):
                self._pool[candidate.program] = Proposal(candidate, score)
        return [self._pool[program] for program in distinct if program in self._pool]

    def _breed(self, parents: Sequence[Proposal], count: int) -> list[Proposal]:
        chosen = self._random.choices(parents, k=count) if parents else []
        return self._add(self._space.mutate(parent.candidate) for parent in chosen)

    def _varied(self, count: int, picks: Counter[Hashable]) -> list[Proposal]:
        """The best, where each pick counts against its like."""
        families: dict[Hashable, list[Proposal]] = {}
        for proposal in sorted(self._pool.values(), key=lambda proposal: proposal.score):
            families.setdefault(_tile(proposal.candidate), []).append(proposal)
        picks = picks.copy()

        def worth(tile: Hashable) -> float:
            best = families[tile][-1]
            discount = _SAME_TILE ** picks[tile] * _SAME_SKETCH ** picks[_sketch(best.candidate)]
            return best.score - abs(best.score) * (1 - discount)

        chosen: list[Proposal] = []
        while families and len(chosen) < count:
            tile = max(families, key=worth)
            chosen.append(families[tile].pop())
            picks.update((tile, _sketch(chosen[-1].candidate)))
            if not families[tile]:
                del families[tile]
        return chosen

    def _take(self, proposals: list[Proposal]) -> list[Proposal]:
        for candidate, _ in proposals:
            del self._pool[candidate.program]
            self._taken.add(candidate.program)
            self._picks.update((_tile(candidate), _sketch(candidate)))
        return proposals

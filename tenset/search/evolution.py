"""Choose the programs worth measuring: evolve candidates under a score, then pick varied ones."""

import heapq
import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from tenset.program.task import Program
from tenset.search.candidate import Candidate
from tenset.search.space import Space

Score = Callable[[Sequence[Program]], np.ndarray]  # higher is better; NaN rules a program out

_SAMPLES, _GENERATIONS, _CHILDREN, _PARENTS, _KEPT = 512, 3, 256, 32, 512
# A score is a little less telling each time that a program's sketch, or its tile too, is picked.
_SAME_SKETCH, _SAME_TILE = 0.98, 0.97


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
        self._pool: dict[Program, Candidate] = {}
        self._results: list[tuple[float, Candidate]] = []
        self._picks: Counter[Hashable] = Counter()
        self._is_evolved = False  # for the next proposal

    def exclude(self, programs: Iterable[Program]) -> None:
        self._taken.update(programs)
        self._pool = {key: each for key, each in self._pool.items() if key not in self._taken}

    def forget(self) -> None:
        """Its space has changed, so what it has scored may no longer be in it."""
        self._pool, self._is_evolved = {}, False

    @property
    def population(self) -> list[Candidate]:
        return [*self._pool.values()]

    def adopt(self, population: Iterable[Candidate]) -> None:
        """One that has evolved elsewhere, so that the next proposal only picks."""
        self._pool = {each.program: each for each in population if each.program not in self._taken}
        self._is_evolved = True

    def observe(self, candidate: Candidate, latency_seconds: float) -> None:
        if math.isfinite(latency_seconds) and candidate.choices:  # or it cannot breed
            self._results.append((latency_seconds, candidate))
            self._results.sort(key=lambda result: result[0])

    def evolve(self, count: int, rescore: bool = False, effort: float = 1) -> None:
        """For a proposal of `count`. `rescore` says that scores changed."""
        if rescore:
            known, self._pool = self._pool, {}
            self._add(known.values())
        effort *= self._space.effort
        parents = max(round(_PARENTS * min(effort, 1)), 1)
        effort *= max(count / 16, 0.25 if self._pool else 1)
        self._add(self._space.sample() for _ in range(int(_SAMPLES * effort) + count))
        for _ in range(_GENERATIONS):
            self._breed(self._varied(parents, Counter()), int(_CHILDREN * effort))

    def propose(self, count: int, rescore: bool = False, effort: float = 1) -> list[Candidate]:
        """Fewer than `count` only when the space runs out."""
        if not self._is_evolved:
            self.evolve(count, rescore, effort)
        self._is_evolved = False
        # Half of the picks stay near what ran fastest, wherever the model would rather go.
        fastest = [candidate for _, candidate in self._results[:2]]
        near = self._breed(fastest, 32 * count)
        picks = self._take(sorted(near, key=lambda candidate: -candidate.score)[: count // 2])
        picks += self._take(self._varied(count - len(picks), self._picks))
        best = sorted(self._pool.values(), key=lambda candidate: -candidate.score)[:_KEPT]
        self._pool = {candidate.program: candidate for candidate in best}
        return picks

    def _add(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Score the new ones; return all that are open to being picked."""
        distinct = {each.program: each for each in candidates if each.program not in self._taken}
        new = [each for program, each in distinct.items() if program not in self._pool]
        scores = self._score([each.program for each in new]).tolist() if new else []
        for candidate, score in zip(new, scores, strict=True):
            if not math.isnan(score):
                self._pool[candidate.program] = candidate._replace(score=score)
        return [self._pool[program] for program in distinct if program in self._pool]

    def _breed(self, parents: Sequence[Candidate], count: int) -> list[Candidate]:
        chosen = self._random.choices(parents, k=count) if parents else []
        return self._add(self._space.mutate(parent) for parent in chosen)

    def _varied(self, count: int, picks: Counter[Hashable]) -> list[Candidate]:
        """The best, where each pick counts against its like."""
        families: dict[Hashable, list[Candidate]] = {}
        for candidate in sorted(self._pool.values(), key=lambda candidate: candidate.score):
            families.setdefault(_tile(candidate), []).append(candidate)
        picks = picks.copy()

        def worth(tile: Hashable) -> float:
            best = families[tile][-1]
            discount = _SAME_TILE ** picks[tile] * _SAME_SKETCH ** picks[_sketch(best)]
            return best.score - abs(best.score) * (1 - discount)

        # A worth only falls, so one that is still the best when it is worked out again is so.
        queue = [(-worth(tile), order, tile) for order, tile in enumerate(families)]
        heapq.heapify(queue)
        chosen: list[Candidate] = []
        while queue and len(chosen) < count:
            known, order, tile = heapq.heappop(queue)
            if known == -worth(tile):
                chosen.append(families[tile].pop())
                picks.update((tile, _sketch(chosen[-1])))
            if families[tile]:
                heapq.heappush(queue, (-worth(tile), order, tile))
        return chosen

    def _take(self, candidates: list[Candidate]) -> list[Candidate]:
        for candidate in candidates:
            del self._pool[candidate.program]
            self._taken.add(candidate.program)
            self._picks.update((_tile(candidate), _sketch(candidate)))
        return candidates

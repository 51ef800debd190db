"""Anneal over a model of the task's own trials, and measure the best configs that this finds.

The trees learn what a trained cost model got wrong, so the first trials are already its picks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenset.learning.models.xgb_builds import import_xgboost
from tenset.templates.space import ConfigSpace
from tenset.templates.tuners import Describe, Described, Tuner

_CHAINS, _STEPS, _FIRST_STEPS = 48, 12, 32
_RANDOM_SHARE = 0.05
_SMALLEST_BATCH = 8  # early trials teach the model the most, so it learns between few of them
_SAME_VALUE = 0.1  # of the scores' range: what a pick loses if all its values were picked already
_ROUNDS = 40
_TREES = {"max_depth": 4, "eta": 0.15, "colsample_bynode": 0.3, "nthread": 1}
# The factor takes a trained model's scores, from 0 to 1, to the scale of the loss.
LOSSES: dict[str, tuple[dict[str, Any], float]] = {
    "rank": (
        {
            "objective": "rank:pairwise",
            "lambdarank_pair_method": "mean",
            "lambdarank_num_pair_per_sample": 8,
            "lambdarank_normalization": False,
            "lambdarank_score_normalization": False,
            "reg_lambda": 8,
        },
        8,
    ),
    "reg": ({"objective": "reg:squarederror"}, 1),
}

Score = Callable[[Sequence[int]], np.ndarray]


class XgbTuner(Tuner):
    def __init__(self, space: ConfigSpace, seed: int, loss: str = "rank") -> None:
        super().__init__(space, seed)
        self._seed, self._loss = seed, loss
        self._history: list[tuple[Described, np.ndarray]] = []
        self._chains: list[int] = []
        self._rows: dict[int, tuple[np.ndarray, float]] = {}  # of the configs in use

    def learn(self, described: Described, latency_seconds: np.ndarray) -> None:
        # Another task's knobs have other options, so they count as missing.
        width = len(self.space.features(0))
        features = np.pad(described.features, ((0, 0), (0, width)), constant_values=np.nan)
        self._history.append((Described(features, described.scores), latency_seconds))

    def propose(self, count: int, describe: Describe) -> list[int]:
        count = min(count, max(_SMALLEST_BATCH, len(self.measured) // 4))
        found = self._anneal(self._fitted(describe))
        wanted = sum(self._random.random() >= _RANDOM_SHARE for _ in range(count))
        picks = self._varied(found, wanted)
        picks += self._drawn(count - len(picks), picks)
        kept = (*self.measured, *self._chains, *picks)
        self._rows = {number: self._rows[number] for number in kept if number in self._rows}
        return picks

    def _described(self, numbers: Sequence[int], describe: Describe) -> Described:
        if new := [number for number in dict.fromkeys(numbers) if number not in self._rows]:
            for number, features, score in zip(new, *describe(new), strict=True):
                row = np.append(features, self.space.features(number)).astype(np.float32)
                self._rows[number] = row, score
        rows, scores = zip(*(self._rows[number] for number in numbers), strict=True)
        return Described(np.array(rows), np.array(scores, np.float32))

    def _fitted(self, describe: Describe) -> Score:
        xgboost = import_xgboost()
        settings, factor = LOSSES[self._loss]
        tasks = list(self._history)
        if self.measured:
            latencies = np.array([*self.measured.values()])
            tasks.append((self._described([*self.measured], describe), latencies))
        tasks = [(described, seconds) for described, seconds in tasks if seconds.min() < math.inf]
        booster = None
        if tasks:
            matrix = xgboost.DMatrix(
                np.concatenate([described.features for described, _ in tasks]),
                np.concatenate([seconds.min() / seconds for _, seconds in tasks]),
                base_margin=factor * np.nan_to_num(np.concatenate([d.scores for d, _ in tasks])),
                group=[len(seconds) for _, seconds in tasks] if self._loss == "rank" else None,
                nthread=1,
            )
            booster = xgboost.train(_TREES | settings | {"seed": self._seed}, matrix, _ROUNDS)

        def score(numbers: Sequence[int]) -> np.ndarray:
            features, scores = self._described(numbers, describe)
            if booster:
                scores = (
                    scores
                    + booster.inplace_predict(features, base_margin=0 * np.nan_to_num(scores))
                    / factor
                )
            return np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)

        return score

    def _anneal(self, score: Score) -> dict[int, float]:
        """The score of each new config that the chains tried."""
        steps = _STEPS if self._chains else _FIRST_STEPS
        fastest = sorted(self.measured, key=self.measured.__getitem__)[:4] * 3
        going_on = self._random.sample(self._chains, len(self._chains) // 2)
        chains = [*fastest, *going_on]
        chains += [self._random.randrange(self.space.size) for _ in range(_CHAINS - len(chains))]
        scores = score(chains).tolist()
        found = dict(zip(chains, scores, strict=True))
        spread = float(np.std([each for each in scores if each > -math.inf] or [0]))
        for step in range(steps):
            temperature = 0.25 * spread * (1 - step / steps)
            moves = [self.space.neighbour(number, self._random) for number in chains]
            for at, (move, gain) in enumerate(zip(moves, score(moves).tolist(), strict=True)):
                found[move] = gain
                if gain >= scores[at] - temperature * self._random.expovariate(1):
                    chains[at], scores[at] = move, gain
        self._chains = chains
        return {
            number: value
            for number, value in found.items()
            if number not in self.measured and value > -math.inf
        }

    def _varied(self, found: dict[int, float], count: int) -> list[int]:
        """The best, where each pick counts against those that share its values or its program."""
        best = sorted(found, key=lambda number: -found[number])[: 16 * count]
        if not best:
            return []
        worth = np.array([found[number] for number in best])
        loss = _SAME_VALUE * (max(found.values()) - min(found.values()))
        width = len(self._rows[best[0]][0]) - len(self.space.features(0))
        programs = [self._rows[number][0][:width].tobytes() for number in best]
        tried = {self._rows[number][0][:width].tobytes() for number in self.measured}
        digits = np.array([self.space.digits(number) for number in best]).reshape(len(best), -1)
        is_picked = np.zeros(digits.shape, bool)
        picks = []
        for _ in range(min(count, len(best))):
            is_repeat = np.array([program in tried for program in programs])
            at = int(
                np.argmax(
                    worth - loss * (is_picked.sum(1) / max(digits.shape[1], 1) + 5 * is_repeat)
                )
            )
            picks.append(best[at])
            tried.add(programs[at])
            is_picked |= digits == digits[at]
            worth[at] = -np.inf
        return picks

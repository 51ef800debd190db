"""How far a score can be trusted: over other tasks, and given the noise of its measurements."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tenset.learning.models.metrics import ScoredTask, picked_seconds

_RESAMPLINGS, _PERCENTILES = 1000, (2.5, 97.5)
_LEAST_REPEATS = 10
_NOISY_DRAWS, _USUAL_SHARE = 20, 0.9

Calls = Mapping[str, int]  # of one network, by task


def interval(
    networks: Sequence[Calls], scored: Mapping[str, ScoredTask], k: int
) -> tuple[float, float]:
    """The middle 95% of the networks' mean top-k score, when tasks are drawn with replacement."""
    names = sorted({name for network in networks for name in network})
    calls = np.array([[network.get(name, 0) for network in networks] for name in names])
    seconds = np.array([picked_seconds(scored[name], k) for name in names])
    shares = np.full(len(names), 1 / len(names))
    draws = np.random.default_rng(0).multinomial(len(names), shares, _RESAMPLINGS)
    best, picked = (draws * each @ calls for each in seconds.T)
    scores = np.ma.masked_array(best, picked == 0) / picked  # a draw may miss a whole network
    low, high = np.percentile(scores.mean(axis=1).compressed(), _PERCENTILES)
    return float(low), float(high)


def noise_of(repeats: Iterable[Sequence[float]]) -> np.ndarray:
    """Errors of one measurement, as logarithms, from the latencies of programs that have several.
    Empty if those are too few to tell."""
    ran = ([each for each in own if each < np.inf] for own in repeats)
    differences = np.array([np.log(own[1] / own[0]) for own in ran if own[1:]])
    return differences / np.sqrt(2) if len(differences) >= _LEAST_REPEATS else np.zeros(0)


def perfectly_scored(
    scored: Mapping[str, ScoredTask], noise: np.ndarray
) -> list[dict[str, ScoredTask]]:
    """Draws of what a model that knew every true latency would be held to. The measured latencies
    stand for the true ones, and get the noise once more."""
    # The usual noise goes either way, but a disturbance only ever adds time.
    sizes, generator = np.abs(noise), np.random.default_rng(0)
    errors = np.concatenate([sizes, -np.minimum(sizes, np.quantile(sizes, _USUAL_SHARE))])

    def again(task: ScoredTask) -> ScoredTask:
        factors = np.exp(generator.choice(errors, len(task.scores)))
        return ScoredTask(task.labels, task.latency_seconds * factors)

    return [{name: again(task) for name, task in scored.items()} for _ in range(_NOISY_DRAWS)]

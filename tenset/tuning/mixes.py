"""TenSet's random search over whole networks, which `--search-type random` asks for."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from tenset.measure.device import Device
from tenset.measure.jit import run_in_process
from tenset.measure.threads import configure_threads
from tenset.measure.timing import time_in_turns
from tenset.search.candidate import Candidate
from tenset.tuning.progress import Progress

if TYPE_CHECKING:
    from tenset.tuning.search import Searched

_MIXES, _MIXED_SHARE, _CLEAR_GAIN = 12, 0.3, 1.01
_MIX_SECONDS = 0.5


def best_mix(
    searched: "Searched",
    finalists: Sequence[Sequence[Candidate]],
    device: Device,
    seed: int,
    progress: Progress,
) -> list[Candidate]:
    """Random mixes of the finalists challenge the fastest of each task."""

    def runner(mix: Sequence[Candidate]) -> Callable[[], object]:
        executable = searched.imported.executable([each.kernel for each in mix], device.target)
        return partial(run_in_process(executable), searched.imported.inputs)

    if device.is_simulated:  # the whole network would choose for the cores that are here
        progress.note(f"Mixes of finalists are not timed, as {device.threads} threads cannot run")
        return [own[0] for own in finalists]
    configure_threads(device.threads)
    winners, generator = [own[0] for own in finalists], random.Random(seed)
    champion, has_choice, tried, won = runner(winners), max(map(len, finalists)) > 1, 0, 0
    while has_choice and tried < _MIXES and time.monotonic() <= searched.deadline:
        tried += 1
        mix = [
            generator.choice(own) if generator.random() < _MIXED_SHARE else winner
            for own, winner in zip(finalists, winners, strict=True)
        ]
        challenger = runner(mix)
        old, new = map(statistics.median, time_in_turns([champion, challenger], _MIX_SECONDS))
        if new < old / _CLEAR_GAIN:
            winners, champion, won = mix, challenger, won + 1
    progress.note(f"Mixes of finalists timed in the whole network: {tried}; kept: {won}")
    return winners

"""Features that stay on disk, and are read in batches as often as a model asks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tenset.errors import TensetError
from tenset.learning.dataset.programs import Programs
from tenset.learning.dataset.store import chunk_sizes, read_programs
from tenset.learning.features.lists import LOOP_NEST, FeatureList
from tenset.system.files import state_of

_SAMPLE_RUNS, _RUN_ROWS = 8192, 32


@dataclass(frozen=True, eq=False)
class StoredFeatures:
    """The float16 rows of some datasets that a mask takes. `states` has each file's `state_of`
    from before its latencies were read."""

    states: Mapping[Path, object]
    taken: np.ndarray
    feature_list: FeatureList = LOOP_NEST

    def __len__(self) -> int:
        return int(np.count_nonzero(self.taken))

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """All but the last have `size` rows, wherever chunks and files end."""
        pieces = (programs.features for programs in self.pieces())
        width = len(self.feature_list.names)
        rows = np.empty((0, width), np.float16)
        for left in range(len(self), 0, -size):
            batch, filled = np.empty((min(size, left), width), np.float16), 0
            while filled < len(batch):
                rows = rows if len(rows) else next(pieces)
                count = min(len(rows), len(batch) - filled)
                batch[filled : filled + count], rows = rows[:count], rows[count:]
                filled += count
            yield batch

    def whole(self) -> Programs:
        return Programs(
            next(self.batches(len(self))),
            lambda: [source for programs in self.pieces() for source in programs.sources],
            self.feature_list,
        )

    def pieces(self) -> Iterator[Programs]:
        """Those of each chunk that has some."""
        left = self.taken
        for path in self.states:
            own, left = np.split(left, [sum(self._chunk_sizes(path))])
            yield from read_programs(path, own)

    def take(self, positions: np.ndarray) -> "StoredFeatures":
        """The positions are sorted."""
        taken = np.zeros_like(self.taken)
        taken[np.flatnonzero(self.taken)[positions]] = True
        return replace(self, taken=taken)

    def dealt(self, count: int) -> list[np.ndarray]:
        """The positions of the rows, in at most `count` shares. Chunks are dealt in turn like
        cards, so each share is of all machines and tasks, and is read without the others."""
        sizes = [size for path in self.states for size in self._chunk_sizes(path)]
        rows = np.array(list(map(np.count_nonzero, np.split(self.taken, np.cumsum(sizes)))))
        rows = rows[rows > 0]
        owners = (np.arange(len(rows), dtype=np.int32) % count).repeat(rows)
        return [np.flatnonzero(owners == share) for share in range(min(count, len(rows)))]

    def _chunk_sizes(self, path: Path) -> list[int]:
        if state_of(path) != self.states[path]:
            raise TensetError(f"{path}: changed while it was in use; run the command again")
        return chunk_sizes(path)


def sample_of(rows: Programs | StoredFeatures) -> tuple[np.ndarray, Programs]:
    """Positions, and those rows in memory. They are short runs, so that a task has several."""
    starts = np.arange(0, len(rows), (len(rows) // (_SAMPLE_RUNS * _RUN_ROWS) + 1) * _RUN_ROWS)
    positions = (starts[:, None] + np.arange(_RUN_ROWS)).ravel()
    positions = positions[positions < len(rows)]
    sample = rows.take(positions)
    return positions, sample.whole() if isinstance(sample, StoredFeatures) else sample

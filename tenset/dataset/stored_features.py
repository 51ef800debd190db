"""Features that stay on disk, and are read in batches as often as a model asks."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from tenset.dataset.programs import Programs
from tenset.dataset.store import read_programs
from tenset.errors import TensetError
from tenset.features.lists import LOOP_NEST, FeatureList


def state_of(path: Path) -> tuple[int, ...] | None:
    """Changes with any write, as no program can set a file's ctime. None for no regular file."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class StoredFeatures:
    """The float16 rows of some datasets that a mask takes. `states` has each file's `state_of`
    from before its latencies were read."""

    def __init__(
        self,
        states: Mapping[Path, object],
        taken: np.ndarray,
        feature_list: FeatureList = LOOP_NEST,
    ) -> None:
        self.feature_list = feature_list
        self._states = states
        self._taken = taken

    def __len__(self) -> int:
        return int(np.count_nonzero(self._taken))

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
        start = 0
        for path, state in self._states.items():
            if state_of(path) != state:
                raise TensetError(f"{path}: changed while it was in use; run the command again")
            for programs in read_programs(path):
                if (taken := self._taken[start : start + len(programs)]).any():
                    yield programs.take(taken)
                start += len(programs)

"""Features that stay on disk, and are read in batches as often as a model asks."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from tenset.dataset.store import read_rows
from tenset.errors import TensetError
from tenset.features.names import FEATURE_NAMES


def state_of(path: Path) -> tuple[int, ...] | None:
    """Changes with any write, as no program can set a file's ctime. None for no regular file."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class StoredFeatures:
    """The float16 rows of some datasets that a mask takes. `states` has each file's `state_of`
    from before its latencies were read."""

    def __init__(self, states: Mapping[Path, object], taken: np.ndarray) -> None:
        self._states = states
        self._taken = taken

    def __len__(self) -> int:
        return int(np.count_nonzero(self._taken))

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """All but the last have `size` rows, wherever chunks and files end."""
        pieces = (rows for rows in self._pieces() if len(rows))
        rows = np.empty((0, len(FEATURE_NAMES)), np.float16)
        for left in range(len(self), 0, -size):
            batch, filled = np.empty((min(size, left), len(FEATURE_NAMES)), np.float16), 0
            while filled < len(batch):
                rows = rows if len(rows) else next(pieces)
                count = min(len(rows), len(batch) - filled)
                batch[filled : filled + count], rows = rows[:count], rows[count:]
                filled += count
            yield batch

    def whole(self) -> np.ndarray:
        return next(self.batches(len(self)))

    def _pieces(self) -> Iterator[np.ndarray]:
        start = 0
        for path, state in self._states.items():
            if state_of(path) != state:
                raise TensetError(f"{path}: changed while it was in use; run the command again")
            for rows in read_rows(path):
                yield rows[self._taken[start : start + len(rows)]]
                start += len(rows)

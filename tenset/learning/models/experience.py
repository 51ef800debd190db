"""What a model has learnt from, and so how far to trust it with other programs."""

from dataclasses import dataclass

import numpy as np

from tenset.learning.dataset.programs import Programs
from tenset.learning.features.estimate.reading import column, log_speeds
from tenset.learning.features.lists import LOOP_NEST, FeatureList

# Of what a model has learnt about one compiler's code, the share that holds for the other's.
FOREIGN_SHARE = 0.3
_SHAPE_COLUMNS = [at for at, name in enumerate(LOOP_NEST.names) if name.startswith("statement0.")]
_MARGIN = 0.5  # in features, which are logarithms
_MOST_UNSEEN = 0.08  # of a program's features


def base_scores(features: np.ndarray, feature_list: FeatureList) -> np.ndarray:
    """The logarithm of each one's estimated speed. MetaSchedule's programs have none."""
    return (
        log_speeds(features) if feature_list is LOOP_NEST else np.zeros(len(features), np.float32)
    )


def are_of_stock_tvm(features: np.ndarray, feature_list: FeatureList) -> np.ndarray:
    if feature_list is not LOOP_NEST:
        return np.zeros(len(features), bool)
    return column(features, "physics.stock_tvm") > 0


@dataclass(frozen=True)
class Experience:
    """Plain values, for a model's file."""

    compilers: list[bool]  # whether TVM's own
    lanes: list[int]
    least: list[float]  # of the features of the first statement
    most: list[float]

    @staticmethod
    def of(programs: Programs) -> "Experience":
        features = programs.features
        return Experience(
            np.unique(are_of_stock_tvm(features, LOOP_NEST)).tolist(),
            np.unique(column(features, "lanes").round().astype(int)).tolist(),
            features[:, _SHAPE_COLUMNS].min(axis=0).tolist(),
            features[:, _SHAPE_COLUMNS].max(axis=0).tolist(),
        )

    def __or__(self, other: "Experience") -> "Experience":
        return Experience(
            sorted({*self.compilers, *other.compilers}),
            sorted({*self.lanes, *other.lanes}),
            [*map(min, self.least, other.least)],
            [*map(max, self.most, other.most)],
        )

    def shares(self, programs: Programs) -> np.ndarray:
        """What the learnt part of each one's score counts for."""
        is_known = np.isin(are_of_stock_tvm(programs.features, LOOP_NEST), self.compilers)
        return np.where(is_known, np.float32(1), np.float32(FOREIGN_SHARE))

    def gap(self, programs: Programs) -> str:
        """How tenset's programs differ from all that it has met; empty if they are alike."""
        new, shapes = Experience.of(programs), programs.features[:, _SHAPE_COLUMNS]
        if all(self.compilers):
            return "only from Ansor's programs, which another compiler built"
        if set(new.lanes).isdisjoint(self.lanes):
            seen = " or ".join(map(str, self.lanes))
            return f"from vectors of {seen} lanes, and these have {max(new.lanes)}"
        is_unseen = (shapes < np.subtract(self.least, _MARGIN)) | (
            shapes > np.add(self.most, _MARGIN)
        )
        return "from other kinds or sizes of task" if is_unseen.mean() > _MOST_UNSEEN else ""

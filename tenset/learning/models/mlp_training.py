"""Train the segment-sum network of TVM pull request 11961 with PyTorch."""

from functools import partial

import numpy as np
import torch
from torch import nn

from tenset.learning.dataset.programs import Examples
from tenset.learning.models.arrays import Arrays
from tenset.learning.models.cost_model import Settings
from tenset.learning.models.mlp_network import NORM_EPSILON, statements_of
from tenset.learning.models.network_training import Run, trained

_HIDDEN = 256


class Network(nn.Module):
    """The twin of `mlp_network.scores_of`, which scores without PyTorch. A test compares them."""

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__()
        self.encode0, self.encode1 = nn.Linear(width, _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN)
        self.norm = nn.BatchNorm1d(_HIDDEN, NORM_EPSILON) if settings.batch_norm else nn.Identity()
        self.residual0, self.residual1 = nn.Linear(_HIDDEN, _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN)
        self.head = nn.Linear(_HIDDEN, 1)
        self.last = nn.Sigmoid() if settings.sigmoid else nn.Identity()

    def forward(self, statements: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        codes = self.encode1(self.encode0(statements).relu()).relu()
        sums = self.norm(codes.new_zeros(int(owners[-1]) + 1, _HIDDEN).index_add(0, owners, codes))
        sums = sums + self.residual0(sums).relu()
        sums = sums + self.residual1(sums).relu()
        return self.last(self.head(sums)[:, 0])


def train(
    examples: Examples, inputs: Arrays, start: Arrays, settings: Settings, run: Run
) -> Arrays:
    def arguments(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        return statements_of(examples.programs.features[rows], inputs)

    new = partial(Network, len(inputs["mean"]), settings)
    return trained(new, arguments, examples, start, settings.epochs, run)

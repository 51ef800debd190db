"""Train TLP's network with PyTorch."""

import numpy as np
import torch
from torch import nn

from tenset.learning.dataset.programs import Examples
from tenset.learning.models.arrays import Arrays
from tenset.learning.models.cost_model import Settings
from tenset.learning.models.network_training import Run, trained
from tenset.learning.models.tlp_network import HEADS, WIDTH, Sentences

_HIDDEN = 96  # the paper has 256, and a GPU
_EPOCH_BATCHES = 160  # at most, so that training takes minutes on any dataset


class Network(nn.Module):
    """The twin of `tlp_network.scores_of`, which scores without PyTorch. A test compares them."""

    def __init__(self) -> None:
        super().__init__()
        self.encode0, self.encode1 = nn.Linear(WIDTH, _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN)
        self.project, self.mix = nn.Linear(_HIDDEN, 3 * _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN)
        self.residual0, self.residual1 = nn.Linear(_HIDDEN, _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN)
        self.head = nn.Linear(_HIDDEN, 1)

    def forward(self, values: torch.Tensor, is_there: torch.Tensor) -> torch.Tensor:
        values = self.encode1(self.encode0(values).relu()).relu()
        parts = self.project(values).view(*is_there.shape, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mask = torch.where(is_there, 0.0, -1e4)[:, None, None]
        mixed = nn.functional.scaled_dot_product_attention(*parts, mask)
        values = values + self.mix(mixed.transpose(1, 2).reshape(values.shape))
        values = values + self.residual0(values).relu()
        values = values + self.residual1(values).relu()
        return (self.head(values)[..., 0] * is_there).sum(1)


def train(
    examples: Examples, inputs: Arrays, start: Arrays, settings: Settings, run: Run
) -> Arrays:
    sentences = Sentences(examples.programs.steps)

    def arguments(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        return sentences.padded(rows)

    return trained(Network, arguments, examples, start, settings.epochs, run, _EPOCH_BATCHES)

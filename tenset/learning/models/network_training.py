"""Train a network to rank, with PyTorch. The settings are those of TVM pull request 11961."""

import importlib
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from tenset.learning.dataset.programs import Examples
from tenset.learning.dataset.split import rows_by_group, slices
from tenset.learning.models.arrays import Arrays

_BATCH = 128
_RATE, _WEIGHT_DECAY, _GRADIENT_NORM = 7e-4, 1e-6, 0.5
_RATE_EPOCHS, _RATE_FACTOR = 5, 0.8
_TASKS_FOR_EACH_HELD_OUT = 10


class Run(NamedTuple):
    estimates: np.ndarray  # added to each record's score
    seed: int
    use_gpu: bool
    holds_out: bool  # some tasks, on which the best epoch is chosen; else it is the last


def lambda_rank_loss(
    scores: torch.Tensor, labels: torch.Tensor, groups: torch.Tensor
) -> torch.Tensor:
    """The logistic loss of each pair in a task, times the change in NDCG if the two swapped."""
    with torch.no_grad():
        is_same = groups[:, None] == groups

        def discounts(values: torch.Tensor) -> torch.Tensor:
            places = values.argsort(descending=True, stable=True).argsort()
            return 1 / torch.log2(2.0 + (is_same & (places < places[:, None])).sum(1))

        gains, now = 2**labels - 1, discounts(scores)
        gains = gains / (is_same.float() @ (gains * discounts(labels))).clamp(min=1e-9)
        pair_weights = (gains[:, None] - gains).clamp(min=0) * (now[:, None] - now).abs() * is_same
    return (pair_weights * nn.functional.softplus(scores - scores[:, None])).sum()


def _import_compiler() -> None:
    """The optimizer would, and leave an empty cache in TMPDIR. Nothing is compiled here."""
    name = "TORCHINDUCTOR_CACHE_DIR"
    if name not in os.environ:
        os.environ[name] = tempfile.gettempdir()
        try:
            importlib.import_module("torch._dynamo")
        finally:
            del os.environ[name]


def finds_gpu() -> bool:
    return torch.cuda.is_available()


def trained(
    new_network: Callable[[], nn.Module],
    arguments: Callable[[np.ndarray], Sequence[np.ndarray]],
    examples: Examples,
    start: Arrays,
    epochs: int,
    run: Run,
    most_batches: int | None = None,
) -> Arrays:
    """`arguments` gives the network's for some records. An epoch has `most_batches` at most."""
    generator, device = np.random.default_rng(run.seed), "cuda" if run.use_gpu else "cpu"
    tasks = rows_by_group(examples.groups)
    tasks = [tasks[number] for number in generator.permutation(len(tasks))]
    unseen = len(tasks) // _TASKS_FOR_EACH_HELD_OUT if run.holds_out else 0
    held_out = (
        _batches(tasks[:unseen], generator)[: most_batches and most_batches // 4] if unseen else []
    )

    def loss_of(rows: np.ndarray) -> torch.Tensor:
        known = run.estimates[rows], examples.labels[rows].astype(np.float32), examples.groups[rows]
        estimates, labels, groups, *given = (
            torch.from_numpy(each).to(device) for each in (*known, *arguments(rows))
        )
        return lambda_rank_loss(network(*given) + estimates, labels, groups)

    _import_compiler()
    with _repeatable(run.seed):
        network = new_network()
        if start:
            network.load_state_dict({name: torch.tensor(each) for name, each in start.items()})
        network.to(device)
        optimizer = torch.optim.Adam(
            network.parameters(), _RATE, weight_decay=_WEIGHT_DECAY, fused=True
        )
        best, least_loss = _weights_of(network), math.inf
        for epoch in range(epochs):
            optimizer.param_groups[0]["lr"] = _RATE * _RATE_FACTOR ** (epoch // _RATE_EPOCHS)
            network.train()
            for rows in _batches(tasks[unseen:], generator)[:most_batches]:
                optimizer.zero_grad()
                loss_of(rows).backward()
                nn.utils.clip_grad_norm_(network.parameters(), _GRADIENT_NORM)
                optimizer.step()
            network.eval()
            with torch.no_grad():
                loss = sum(loss_of(rows).item() for rows in held_out)
            if loss <= least_loss:
                best, least_loss = _weights_of(network), loss
    return best


def _batches(tasks: list[np.ndarray], generator: np.random.Generator) -> list[np.ndarray]:
    """Runs of one task's records, so that a batch has pairs. Small tasks share a batch."""
    runs = [run for rows in tasks for run in slices(generator.permutation(rows), _BATCH)]
    order = np.concatenate([runs[number] for number in generator.permutation(len(runs))])
    return [rows for rows in slices(order, _BATCH) if len(rows) > 1]


def _weights_of(network: nn.Module) -> Arrays:
    return {name: each.cpu().numpy().copy() for name, each in network.state_dict().items()}


@contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    """On one thread, whose sums have one order. The caller's own use of PyTorch is left alone."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.random.default_generator.manual_seed(seed % (1 << 63))
            yield
    finally:
        torch.set_num_threads(threads)

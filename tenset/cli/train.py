"""tenset train: fit a cost model to a dataset."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenset.cli.make_dataset import cleaning_up_when_terminated
from tenset.cli.values import at_least, counted

if TYPE_CHECKING:
    from tenset.models.metrics import Metrics

_TITLES = ("RMSE", "R^2", "pairwise accuracy", "MAPE", "peak score@1", "peak score@5")


def _ratio(text: str) -> float:
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number over 0 and at most 1")


def truth(text: str) -> bool:
    if text.lower() not in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text[0].lower() in "ty1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--dataset",
        nargs="+",
        action="extend",
        type=Path,
        metavar="FILE",
        help="files of make-dataset (default: dataset.pkl)",
    )
    add(
        "--models",
        default="xgb",
        help="xgb or random, or several joined by @; each is saved as NAME.pkl (default: xgb)",
    )
    add(
        "--split-scheme",
        choices=["within_task", "by_task", "by_target"],
        default="within_task",
        help="what the test set is made of: records of each task, whole tasks or whole machines "
        "(default: within_task)",
    )
    add(
        "--train-ratio",
        type=_ratio,
        default=0.9,
        metavar="RATIO",
        help="the share of the records to train on (default: 0.9)",
    )
    add("--seed", type=at_least(0), default=0, help="of the split and the models (default: 0)")
    add(
        "--use-gpu",
        type=truth,
        nargs="?",
        const=True,
        default=False,
        metavar="BOOL",
        help="train on a CUDA GPU, if XGBoost finds one",
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    # Before XGBoost loads OpenMP, whose long spins slow training tenfold on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    from tenset.dataset.split import training_rows
    from tenset.dataset.store import load_measurements
    from tenset.dataset.stored_features import StoredFeatures, state_of
    from tenset.errors import TensetError
    from tenset.files import check_writable
    from tenset.models.metrics import metrics_of
    from tenset.models.table import new_model

    datasets = list(
        {path.resolve(): path for path in arguments.dataset or [Path("dataset.pkl")]}.values()
    )
    models = {
        Path(f"{name}.pkl"): new_model(name, arguments.seed, arguments.use_gpu)
        for name in arguments.models.split("@")
    }
    for path in models:
        check_writable(path)
        if path.resolve() in map(Path.resolve, datasets):
            raise TensetError(f"{path}: the model would replace this file; give it another name")
    states = {path: state_of(path) for path in datasets}
    dataset = load_measurements(datasets)
    labels = dataset.labels
    trains = training_rows(dataset, arguments.split_scheme, arguments.train_ratio, arguments.seed)
    tests = trains if trains.all() else ~trains
    print(
        f"Training on {trains.sum():,} records and testing on "
        + ("the same ones" if trains.all() else f"{tests.sum():,}")
        + f", of {counted(len(dataset.tasks), 'task')}.",
        flush=True,
    )

    results = {}
    for path, model in models.items():
        start = time.perf_counter()
        with cleaning_up_when_terminated():
            model.fit_stored(StoredFeatures(states, trains), labels[trains], dataset.groups[trains])
        model.save(path)
        if arguments.use_gpu and not model.use_gpu:
            print("XGBoost found no GPU that it can use, and took the CPU.")
        print(f"Trained {model.name} in {time.perf_counter() - start:.1f} s, and saved {path}.")
        results[model.name] = metrics_of(
            model.predict_stored(StoredFeatures(states, tests)),
            labels[tests],
            dataset.groups[tests],
        )
    print_metrics(results)
    return {
        "train_records": int(trains.sum()),
        "test_records": int(tests.sum()),
        "models": {name: metrics._asdict() for name, metrics in results.items()},
    }


def print_metrics(results: Mapping[str, Metrics]) -> None:
    print(f"\n{'':<18}" + "".join(f"{name:>10}" for name in results))
    for title, values in zip(_TITLES, zip(*results.values(), strict=True), strict=True):
        print(
            f"{title:<18}"
            + "".join(f"{'-':>10}" if value is None else f"{value:>10.4f}" for value in values)
        )

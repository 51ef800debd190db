"""tenset train: fit a cost model to a dataset."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenset.cli.flags import add_file, add_list, add_number, add_seed, add_truth
from tenset.cli.printing import print_failed_tasks
from tenset.cli.values import ratio
from tenset.errors import TensetError
from tenset.learning.models.kinds import MODELS, models_with
from tenset.report.wording import counted
from tenset.system.files import check_replaceable, check_writable

if TYPE_CHECKING:
    from tenset.learning.models.cost_model import CostModel
    from tenset.learning.models.metrics import Metrics

_TITLES = ["RMSE", "R^2", "pairwise accuracy", "MAPE", "peak score@1", "peak score@5"]
_TITLES += ["top-1", "top-5", "top-10"]
_SETTINGS = ("objective", "epochs", "batch_norm", "sigmoid")


def _takers(setting: str, word: str = "and") -> str:
    return f" {word} ".join(models_with(setting))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_list(parser, "--dataset", "FILE", "files of make-dataset (default: dataset.pkl)", type=Path)
    add(
        "--models",
        metavar="NAME",
        help=f"{', '.join(MODELS)} or module:Class, or several joined by @; each is saved as "
        "NAME.pkl (default: xgb)",
    )
    help = "adapt this model to the dataset, such as a new machine's, in place of a new one"
    add_file(parser, "--load-model", help, metavar="BASE")
    add_file(parser, "--out-file", "for one model (default: NAME.pkl)")
    help = f"of {_takers('objective')} (default: regression)"
    add("--objective", choices=["regression", "rank"], help=help)
    add_number(parser, "--epochs", f"of {_takers('epochs')} (default: 50)")
    add("--batch-norm", action="store_true", help="mlp normalizes the sum of its statements")
    add("--sigmoid", action="store_true", help="mlp ends in a sigmoid")
    add(
        "--split-scheme",
        choices=["within_task", "by_task", "by_target"],
        default="within_task",
        help="what the test set is made of: records of each task, whole tasks or whole machines "
        "(default: within_task)",
    )
    help = "the share of the records to train on (default: 0.9)"
    add("--train-ratio", type=ratio, default=0.9, metavar="RATIO", help=help)
    add_seed(parser, "of the split and the models", metavar="SEED")
    add_truth(parser, "--use-gpu", f"train on a CUDA GPU, if {_takers('use_gpu', 'or')} finds one")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    # Before XGBoost loads OpenMP, whose long spins slow training tenfold on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    from tenset.learning.dataset.failures import failed_tasks_in
    from tenset.learning.dataset.split import training_rows
    from tenset.learning.dataset.store import load_measurements
    from tenset.learning.dataset.stored_features import StoredFeatures
    from tenset.learning.models.metrics import metrics_of
    from tenset.learning.models.xgb_builds import command_for_gpu
    from tenset.records.folders import distinct
    from tenset.system.files import state_of

    datasets = distinct(arguments.dataset or [Path("dataset.pkl")])
    models = _models(arguments)
    for path in models:
        check_writable(path)
        if path.resolve() in map(Path.resolve, filter(None, [*datasets, arguments.load_model])):
            raise TensetError(
                f"{path}: the new model would replace this file; name another with --out-file"
            )
    if arguments.out_file:
        check_replaceable(arguments.out_file, "model")
    states = {path: state_of(path) for path in datasets}
    dataset = load_measurements(datasets)
    print_failed_tasks(failed_tasks_in(datasets, dataset))
    labels = dataset.labels
    trains = training_rows(dataset, arguments.split_scheme, arguments.train_ratio, arguments.seed)
    if not labels[trains].any():
        raise TensetError(
            f"{', '.join(map(str, datasets))}: all trials in the share to train on failed; "
            "give --train-ratio 1, or measure more"
        )
    tests = trains if trains.all() else ~trains
    print(
        f"Training on {trains.sum():,} records and testing on "
        + ("the same ones" if trains.all() else f"{tests.sum():,}")
        + f", of {counted(len(dataset.tasks), 'task')}.",
        flush=True,
    )

    stored, results = StoredFeatures(states, trains, dataset.feature_list), {}
    for path, model in models.items():
        start = time.perf_counter()
        wants_gpu = arguments.use_gpu
        if wants_gpu and model.name == "xgb" and (command := command_for_gpu()):
            print(f"xgb takes the CPU, as this XGBoost has no CUDA; for a GPU, run: {command}")
            wants_gpu = False
        model.use_gpu = wants_gpu and model.name in models_with("use_gpu")
        if arguments.load_model:
            latency_seconds = dataset.latency_seconds[trains]
            model.observe(stored.whole(), latency_seconds, dataset.groups[trains].tolist())
            model.update(in_full=True)
        else:
            model.fit_stored(stored, labels[trains], dataset.groups[trains])
        if wants_gpu and not model.use_gpu:
            print(f"{model.name} found no GPU that it can use, and took the CPU.")
        seconds = time.perf_counter() - start
        model.predict(next(stored.pieces()))  # a model that cannot score is not saved
        model.save(path)
        verb = "Adapted" if arguments.load_model else "Trained"
        print(f"{verb} {model.name} in {seconds:.1f} s, and saved {path}.", flush=True)
        scores = model.predict_stored(replace(stored, taken=tests))
        results[model.name] = metrics_of(scores, labels[tests], dataset.groups[tests])
    print_metrics(results)
    return {
        "train_records": int(trains.sum()),
        "test_records": int(tests.sum()),
        "models": {name: metrics._asdict() for name, metrics in results.items()},
    }


def _models(arguments: argparse.Namespace) -> dict[Path, CostModel]:
    """By the file that each goes to."""
    from tenset.learning.models.cost_model import Settings
    from tenset.learning.models.table import file_of, load_model_of, new_model

    names = list(dict.fromkeys((arguments.models or "xgb").split("@")))
    chosen = {name: value for name in _SETTINGS if (value := getattr(arguments, name))}
    if len(names) > 1 and (arguments.load_model or arguments.out_file):
        raise TensetError("--load-model and --out-file are for one model; name one in --models")
    base = arguments.load_model and load_model_of(
        arguments.load_model, arguments.models and names[0]
    )
    names = [base.name] if base else names
    for name in chosen:
        flag = f"--{name.replace('_', '-')}"
        if base and name != "epochs":
            raise TensetError(f"{arguments.load_model}: keeps its own settings; leave out {flag}")
        if not set(names) & set(models_with(name)):
            raise TensetError(f"{flag} is for {_takers(name)}; leave it out")
    if base:
        base.seed, base.settings = arguments.seed, replace(base.settings, **chosen)
        models = [base]
    else:
        models = [new_model(name, arguments.seed, Settings(**chosen)) for name in names]
    by_file: dict[Path, CostModel] = {}
    for model in models:
        model.check_trainable()
        path = arguments.out_file or file_of(model.name)
        if by_file.setdefault(path, model) is not model:
            raise TensetError(f"{path}: two models would go there; train one with --out-file")
    return by_file


def print_metrics(results: Mapping[str, Metrics]) -> None:
    width = max(8, *map(len, results)) + 2
    print(f"\n{'':<18}" + "".join(f"{name:>{width}}" for name in results))
    for title, values in zip(_TITLES, zip(*results.values(), strict=True), strict=True):
        cells = ("-" if value is None else f"{value:.4f}" for value in values)
        print(f"{title:<18}" + "".join(f"{cell:>{width}}" for cell in cells))

"""Top-1 and top-5 scores of `xgb` on networks that it has not seen, against Ansor's features.

First the three commands with --hold-out all_five. Then each network in turn is left out alone.
With --peer-share under 1, both sides train and score on that share of the logs.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from commands import run_tenset
from public_records import add_arguments, peer_logs, run_ansor, unpack

from tenset.dataset.split import rows_by_group
from tenset.dataset.store import load_datasets
from tenset.models.metrics import ScoredTask
from tenset.models.network_scores import score_network, usual_shapes
from tenset.models.table import new_model
from tenset.records.catalog import catalog_for, identity

SCORED = ("resnet_50", "mobilenet_v2", "resnext_50")
MIN_SAMPLE_SIZE = 48


def hold_out_all_five(folder: Path, seed: int) -> None:
    run_tenset(folder, "make-dataset", "--hold-out", "all_five")
    seconds = run_tenset(folder, "train", "--seed", seed).seconds
    print(f"tenset, --hold-out all_five: trained in {seconds:.0f} s")
    measured = run_tenset(folder, "eval-model").result["networks"]
    networks = {name: measured[name] for name in SCORED if name in measured}
    networks["mean"] = {
        key: np.mean([score[key] for score in networks.values()]) for key in ("top1", "top5")
    }
    for name, score in networks.items():
        print(f"{name}: top-1 {score['top1']:.3f}, top-5 {score['top5']:.3f}", flush=True)


def leave_each_out(folder: Path, logs: list[Path], seed: int) -> None:
    print("\ntenset, each network left out alone:")
    run_tenset(folder, "make-dataset", "--min-sample-size", 1)
    dataset = load_datasets([folder / "dataset.pkl"])
    labels, tasks = dataset.labels, rows_by_group(dataset.groups)
    is_large = np.bincount(dataset.groups) >= MIN_SAMPLE_SIZE
    for name, network in usual_shapes(catalog_for(logs).networks).items():
        is_unseen = np.isin(
            [owner.task for owner in dataset.tasks], [identity(task) for task in network.tasks]
        )
        if not is_unseen.any():
            continue
        trains = (is_large & ~is_unseen)[dataset.groups]
        model = new_model("xgb", seed)
        model.fit(dataset.features[trains], labels[trains], dataset.groups[trains])
        scored = {
            owner.task: ScoredTask(
                model.predict(dataset.features[rows]), dataset.latency_seconds[rows]
            )
            for owner, rows, unseen in zip(dataset.tasks, tasks, is_unseen, strict=True)
            if unseen and labels[rows].any()
        }
        if score := score_network(network, scored):
            print(f"{name}: top-1 {score.top1:.3f}, top-5 {score.top5:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--skip-each", action="store_true", help="only run --hold-out all_five")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        every_log = unpack(arguments.shared, folder)
        logs = peer_logs(arguments, every_log)
        for log in set(every_log) - set(logs):
            log.unlink()
        hold_out_all_five(folder, arguments.seed)
        if not arguments.skip_each:
            leave_each_out(folder, logs, arguments.seed)
        if arguments.ansor:
            print("\nAnsor's features, TenSet's trees:", flush=True)
            run_ansor(arguments, "featurize", folder / "dataset", folder / "features", *logs)
            print(run_ansor(arguments, "model", folder / "dataset", folder / "features"), end="")


if __name__ == "__main__":
    main()

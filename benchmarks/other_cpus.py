"""Pairs in order on each kind of CPU in the shipped records, by a model that has never met it.

Each seed holds out a third of the tasks, on all machines, and scores only those. "Both" has the
public Ansor records as well as all kinds. A second run in FOLDER measures only what is missing.
"""

import argparse
import re
from functools import partial
from pathlib import Path

import numpy as np
from commands import Results, run_tenset
from public_records import SHARED, unpack

from tenset.learning.dataset.programs import Examples, Programs
from tenset.learning.dataset.store import Dataset, load_datasets
from tenset.learning.models.cost_model import CostModel
from tenset.learning.models.metrics import metrics_of
from tenset.learning.models.table import new_model
from tenset.records.folders import SHIPPED_RECORDS


def compare(dataset: Dataset, seed: int) -> dict:
    names = sorted({owner.task for owner in dataset.tasks})
    unseen = set(np.random.default_rng(seed).permutation(names)[: len(names) // 3])
    is_unseen = np.array([owner.task in unseen for owner in dataset.tasks])[dataset.groups]
    ours = (re.fullmatch(r"(.*), \d+ threads", owner.machine) for owner in dataset.tasks)
    kinds = np.array([each[1] if each else "" for each in ours])[dataset.groups]
    examples = Examples(Programs(dataset.features), dataset.labels, dataset.groups)

    def fitted(rows: np.ndarray) -> CostModel:
        model = new_model("xgb", seed)
        model.fit(examples.take(rows))
        return model

    trains, is_public, table = ~is_unseen & (kinds != ""), kinds == "", {}
    public, everywhere, both = map(fitted, (is_public, trains, trains | is_public))
    for kind in np.unique(kinds[~is_public]).tolist():
        models = {
            "analytical": new_model("analytical"),
            "public": public,
            "other kinds": fitted(trains & (kinds != kind)),
            "all kinds": everywhere,
            "both": both,
        }
        programs, labels, groups = examples.take(is_unseen & (kinds == kind))
        metrics = {
            x: metrics_of(each.predict(programs), labels, groups) for x, each in models.items()
        }
        table[kind] = {name: (each.pairwise_accuracy, each.top1) for name, each in metrics.items()}
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--shared", type=Path, default=SHARED, help="holds public/")
    given = parser.parse_args()
    results = Results(folder := given.folder.resolve())
    unpack(given.shared, folder)
    run_tenset(folder, "make-dataset", "--logs", "dataset/measure_records", SHIPPED_RECORDS)
    dataset = load_datasets([folder / "dataset.pkl"])
    runs = [results.get(f"seed {x}", partial(compare, dataset, x)) for x in range(given.seeds)]
    models = [*next(iter(runs[0].values()))]
    print(f"| pairs, top-1 | {' | '.join(models)} |\n|---|{'--:|' * len(models)}")
    for kind in runs[0]:
        means = (np.mean([run[kind][name] for run in runs], axis=0) for name in models)
        print(f"| {kind} |", *(f"{pairs:.3f}, {top1:.3f} |" for pairs, top1 in means))


if __name__ == "__main__":
    main()

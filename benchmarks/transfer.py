"""A model of the public records, adapted with 500 records of another machine, against 5,000 alone.

Each seed holds out a third of that machine's tasks. The 5,000 records are whole tasks of the rest.
The 500 are ten records each of fifty of those tasks.
"""

import argparse
from pathlib import Path

import numpy as np
from commands import run_tenset
from public_records import SHARED, unpack

from tenset.learning.dataset.programs import Examples, Programs
from tenset.learning.dataset.split import rows_by_group
from tenset.learning.dataset.store import Dataset, load_datasets
from tenset.learning.models.metrics import metrics_of
from tenset.learning.models.table import load_model, new_model
from tenset.records.folders import SHIPPED_RECORDS

FEW, MANY, RECORDS_OF_A_TASK = 500, 5000, 10
METRICS = ("pairwise_accuracy", "top1", "top5")


def compare(dataset: Dataset, base: Path, seed: int) -> dict[str, list[float]]:
    generator, tasks = np.random.default_rng(seed), rows_by_group(dataset.groups)
    tasks = [tasks[number] for number in generator.permutation(len(tasks))]
    held_out, tasks = np.concatenate(tasks[: len(tasks) // 3]), tasks[len(tasks) // 3 :]
    many = np.concatenate(tasks)[:MANY]
    if len(many) < MANY:
        raise SystemExit(f"the logs need at least {MANY * 3 // 2:,} records")
    few = np.concatenate([generator.permutation(rows)[:RECORDS_OF_A_TASK] for rows in tasks])[:FEW]
    examples = Examples(Programs(dataset.features), dataset.labels, dataset.groups)

    models = {"analytical": new_model("analytical"), "the public model": load_model(base)}
    models[f"adapted with {FEW}"] = adapted = load_model(base)
    adapted.observe(examples.programs.take(few), dataset.latency_seconds[few], dataset.groups[few])
    adapted.update(in_full=True)
    for rows in (few, many):
        models[f"from nothing on {len(rows):,}"] = fresh = new_model(adapted.name, seed)
        fresh.fit(examples.take(rows))
    programs, labels, groups = examples.take(held_out)
    metrics = {
        name: metrics_of(each.predict(programs), labels, groups) for name, each in models.items()
    }
    return {name: [getattr(each, key) for key in METRICS] for name, each in metrics.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="xgb")
    parser.add_argument(
        "--logs",
        type=Path,
        default=SHIPPED_RECORDS / "avx512.json.xz",
        help="of the other machine (default: the shipped AVX-512 records)",
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--shared", type=Path, default=SHARED, help="holds public/")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if not (base := folder / f"{arguments.model}.pkl").exists():
        unpack(arguments.shared, folder)
        run_tenset(folder, "make-dataset")
        run_tenset(folder, "train", "--models", arguments.model)
    run_tenset(folder, "make-dataset", "--logs", arguments.logs.resolve(), "--out-file", "own.pkl")
    dataset = load_datasets([folder / "own.pkl"])
    runs = [compare(dataset, base, seed) for seed in range(arguments.seeds)]
    print(f"| `{arguments.model}` | pairs in order | top-1 | top-5 |\n|---|--:|--:|--:|")
    for name in runs[0]:
        columns = np.array([run[name] for run in runs]).T
        print(f"| {name} |", *(f"{each.mean():.3f} ± {each.std():.3f} |" for each in columns))


if __name__ == "__main__":
    main()

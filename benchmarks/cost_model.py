"""Top-1 and top-5 scores of each model on networks that it has not seen, against Ansor's features.

It runs the three commands with --hold-out all_five, for each seed. A second run in FOLDER measures
only what is missing. With --peer-share under 1, both sides use that share of the logs.
"""

import argparse
import shlex
from functools import partial
from pathlib import Path

import numpy as np
from commands import Results, run_tenset
from public_records import add_arguments, peer_logs, run_ansor, unpack

SCORED = ("resnet_50", "mobilenet_v2", "resnext_50")


def measure(model: str, seed: int, folder: Path) -> dict:
    """`model` is a name, and then any flags for train."""
    file = f"{model}, seed {seed}.pkl"
    run = run_tenset(
        folder, "train", "--models", *shlex.split(model), "--seed", seed, "--out-file", file
    )
    scores = run_tenset(folder, "eval-model", "--model-file", file, "--network", *SCORED).result
    return {"seconds": run.seconds, "networks": scores["networks"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "models",
        nargs="*",
        default=["analytical", "xgb", "lgbm", "mlp", "tlp"],
        help='each may carry flags, as in "xgb --objective rank"',
    )
    parser.add_argument("--seeds", type=int, default=3)
    add_arguments(parser)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    results, every_log = Results(folder), unpack(arguments.shared, folder)
    logs = peer_logs(arguments, every_log)
    for log in set(every_log) - set(logs):
        log.unlink()
    run_tenset(folder, "make-dataset", "--hold-out", "all_five")

    print("| model | training | top-1 | top-5 |", *(f"top-1 of {name} |" for name in SCORED))
    print("|---|" + "--:|" * (3 + len(SCORED)))
    for model in arguments.models:
        runs = [
            results.get(f"{model}, seed {seed}", partial(measure, model, seed, folder))
            for seed in range(arguments.seeds)
        ]
        top1, top5 = (  # [seed, network]
            np.array([[run["networks"][name][key] for name in SCORED] for run in runs])
            for key in ("top1", "top5")
        )
        print(
            f"| `{model}` | {np.mean([run['seconds'] for run in runs]):.0f} s |",
            *(f"{each.mean():.3f} ± {each.mean(axis=1).std():.3f} |" for each in (top1, top5)),
            *(f"{each:.3f} |" for each in top1.mean(axis=0)),
            flush=True,
        )
    if arguments.ansor:
        print("\nAnsor's features, TenSet's trees:", flush=True)
        run_ansor(arguments, "featurize", folder / "dataset", folder / "features", *logs)
        print(run_ansor(arguments, "model", folder / "dataset", folder / "features"), end="")


if __name__ == "__main__":
    main()

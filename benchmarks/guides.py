"""The latency that each cost model's search reaches, over that of the shipped model's.

The public model has Ansor's records alone, less those of the networks here. "Both" has the shipped
records too. "First" is the model that the first release shipped, in today's search. Libraries of
one seed are compared run by run; figures are means over the seeds. A second run in FOLDER measures
only what is missing.
"""

import argparse
import shutil
import statistics
import subprocess
from functools import partial
from pathlib import Path

import public_records
from commands import Results, run_tenset
from duel import relative_latencies
from networks import onnx_file

from tenset.records.folders import SHIPPED_RECORDS

GUIDES = {
    "shipped": (),
    "analytical": ("--cost-model", "analytical"),
    "public": ("--load-model", "models/public.pkl"),
    "both": ("--load-model", "models/both.pkl"),
    "first": ("--load-model", "models/first.pkl"),
}
_FIRST_MODEL = "12d068b:tenset/shipped/xgb.pkl"
_TURNS = 60


def train(shared: Path, folder: Path) -> dict:
    folder.mkdir(exist_ok=True)
    show = ["git", "-C", str(Path(__file__).parent), "show", _FIRST_MODEL]
    (folder / "first.pkl").write_bytes(subprocess.check_output(show))
    public_records.unpack(shared, folder)
    run_tenset(folder, "make-dataset", "--hold-out", "all_five")
    run_tenset(folder, "make-dataset", "--logs", SHIPPED_RECORDS, "--out-file", "shipped.pkl")
    shutil.rmtree(folder / "dataset")
    run_tenset(folder, "train", "--out-file", "public.pkl")
    both = "--dataset", "dataset.pkl", "shipped.pkl", "--out-file", "both.pkl"
    return run_tenset(folder, "train", *both).result


def measure(network: str, guides: list[str], trials: int, seed: int, folder: Path) -> dict:
    model, libraries = onnx_file(network, folder), [folder / f"{name}.so" for name in guides]
    for name, library in zip(guides, libraries, strict=True):
        flags = *GUIDES[name], "--n-trials", trials, "--seed", seed, "--output", library
        run_tenset(folder, "tune", "--network", model, *flags)
    latencies = relative_latencies(libraries, _TURNS)
    for library in libraries:
        library.unlink()
    return {name: each / latencies[0] for name, each in zip(guides, latencies, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, (shipped, *others) = parser.add_argument, GUIDES
    add("folder", type=Path)
    add("networks", nargs="*", default=["resnet_50", "mobilenet_v2", "bert_base"])
    add("--guides", nargs="+", choices=others, default=others)
    add("--n-trials", type=int, nargs="+", default=[0, 200])
    add("--seeds", type=int, default=3)
    add("--shared", type=Path, default=public_records.SHARED, help="holds public/")
    given = parser.parse_args()
    results, guides = Results(folder := given.folder.resolve()), [shipped, *given.guides]
    results.get("models", partial(train, given.shared, folder / "models"))
    print(
        f"| network | trials | {' | '.join(given.guides)} |\n|---|--:|{'--:|' * len(given.guides)}"
    )
    for trials in given.n_trials:
        for network in given.networks:
            runs = [
                results.get(
                    f"{network}, {guides}, {trials} trials, seed {seed}",
                    partial(measure, network, guides, trials, seed, folder),
                )
                for seed in range(given.seeds)
            ]
            means = (statistics.fmean(run[name] for run in runs) for name in given.guides)
            print(f"| {network} | {trials} |", *(f"{each:.3f} |" for each in means), flush=True)


if __name__ == "__main__":
    main()

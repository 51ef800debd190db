"""Run published models on real inputs: one library for each, in turns with ONNX Runtime.

    pip install -e '.[benchmarks]'
    python -m benchmarks.published FOLDER [--only NAME ...]

Each model is downloaded into FOLDER and compiled with no shapes and no examples. The task's own
result must equal ONNX Runtime's. Figures are our latency over its latency, on the same threads.
The exit status is 1 if a model fails or a result differs; a missed goal is only shown.

Files, libraries and results in FOLDER are reused, so a run resumes. Delete one to make it again.
"""

import argparse
import json
import sys
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from pathlib import Path

from benchmarks.published_models import WORKLOADS
from benchmarks.published_models.libraries import apart
from benchmarks.published_models.measure import Settings, measure
from benchmarks.published_models.table import print_table
from tenset import TensetError
from tenset.runtime.library import default_threads


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--n-trials", type=int, help="for each library that is compiled (default: tenset's)")
    add("--threads", type=int, default=default_threads())
    add("--json", type=Path, metavar="FILE", help="write the measurements here too")
    add("--recompile", action="store_true", help="make the libraries again")
    add("--retime", action="store_true", help="keep the libraries, but check and time them again")
    add("--no-fixed", action="store_true", help="skip the libraries that are fixed at one size")
    return parser.parse_args()


def main() -> int:
    given = _arguments()
    given.folder.mkdir(parents=True, exist_ok=True)
    settings = Settings(
        given.folder, given.threads, given.n_trials, given.recompile, given.retime, given.no_fixed
    )
    measurements, failures = {}, {}
    for name in given.only:
        try:
            measurements[name] = apart(measure, name, settings)
        except (TensetError, BrokenProcessPool) as error:
            failures[name] = str(error)
            print(f"{name} failed: {error}", file=sys.stderr)
    print_table(measurements, failures)
    if given.json:
        saved = {name: asdict(each) for name, each in measurements.items()}
        given.json.write_text(json.dumps({"models": saved, "failures": failures}, indent=1))
    is_same = all(size.is_same for each in measurements.values() for size in each.sizes)
    return 0 if is_same and not failures else 1


if __name__ == "__main__":
    sys.exit(main())

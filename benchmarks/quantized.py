"""Run quantized models in turns with ONNX Runtime and OpenVINO, on the same file and threads.

    pip install -e '.[benchmarks]'
    python -m benchmarks.quantized FOLDER [NAME ...]

Each model is downloaded into FOLDER, quantized by ONNX Runtime's tools unless it is published so,
and compiled with no shapes and no examples. The tables give latency, the share of the memory
bandwidth that a token reaches, the cost of exact 8-bit weights without VNNI, the library's size,
and quality on the model's task. Quality is as good as ONNX Runtime's unless the mean loss on the
same examples is over three standard errors.
The exit status is 1 if a model fails or its quality is worse; another missed goal is only shown.

Files, libraries and results in FOLDER are reused, so a run resumes. Delete one to make it again.
"""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from benchmarks.published_models.libraries import apart
from benchmarks.quantized_models import WORKLOADS
from benchmarks.quantized_models.cpus import Cpu, cpu_for, older_cpus
from benchmarks.quantized_models.measure import Settings, measure
from benchmarks.quantized_models.tables import print_tables
from tenset import TensetError
from tenset.runtime.library import default_threads


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(WORKLOADS)}")
    add(
        "--target",
        action="append",
        help="as for tune, and may be repeated (default: native, and for the static int8 models "
        "also AVX-512 and AVX2 without VNNI)",
    )
    add("--n-trials", type=int, help="for each library that is compiled (default: tenset's)")
    add("--threads", type=int, default=default_threads())
    add("--seconds", type=float, default=1.0, help="to time each engine at each size (default: 1)")
    add("--recompile", action="store_true", help="make the libraries again")
    add("--retime", action="store_true", help="keep the libraries, but score and time them again")
    return parser


def _plan(names: Sequence[str], targets: Sequence[str] | None) -> list[tuple[str, Cpu]]:
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise TensetError(f"{unknown[0]!r} is no workload; choose from {', '.join(WORKLOADS)}")
    plan = [(name, cpu) for cpu in map(cpu_for, targets or ["native"]) for name in names]
    if not targets:
        twinned = [name for name in names if WORKLOADS[name].quantize_to_7_bits]
        plan += [(name, cpu) for cpu in older_cpus() for name in twinned]
    return plan


def main() -> int:
    parser = _parser()
    given = parser.parse_intermixed_args()
    try:
        plan = _plan(given.names or list(WORKLOADS), given.target)
        given.folder.mkdir(parents=True, exist_ok=True)
    except (TensetError, OSError) as error:
        parser.error(str(error))
    settings = Settings(
        given.folder, given.threads, given.n_trials, given.seconds, given.recompile, given.retime
    )
    measurements, failures = [], []
    for name, cpu in plan:
        try:
            measurements.append(apart(measure, name, cpu, settings))
        except (TensetError, BrokenProcessPool) as error:
            failures.append(f"{name} for {cpu.name} FAILED: {error}")
            print(failures[-1], file=sys.stderr)
    print_tables(measurements, given.threads)
    for failure in failures:
        print(f"\n{failure}")
    is_as_good = all(quality.is_as_good for each in measurements for quality in each.qualities)
    return 0 if is_as_good and not failures else 1


if __name__ == "__main__":
    sys.exit(main())

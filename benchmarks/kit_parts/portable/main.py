"""Check and time tenset's libraries and CUDA kernels on this machine, and write one JSON file.

What needs a missing compiler, peer or GPU is skipped. The exit status is 1 if a result is wrong or
a part fails.
"""

import argparse
import json
import math
import os
import sys
import time
from pathlib import Path

from tenset.runtime.errors import TensetError
from tenset.system.files import temporary_folder

from . import machine
from .cuda import measure_cuda
from .gpu_networks import measure_on_gpu
from .job import Job
from .launches import measure_launches
from .networks import measure_network
from .peers import PEERS, is_installed
from .report import Report, say

_KIT = Path(__file__).resolve().parents[1]
_INTERRUPTED = 130


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("kit-results.json"), help="default: %(default)s")
    add("--only", nargs="+", metavar="PART", help="gpu, launches, cuda or a network (default: all)")
    add("--threads", nargs="+", type=int, metavar="N", help="besides 1 (default: 2, 4 ... all)")
    add("--target", help="one of the kit's (default: the widest that this CPU can run)")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: both")
    add("--seconds", type=float, default=1, help="to time each engine at each count (default: 1)")
    add("--timeout", type=float, default=300, help="seconds for each part (default: 300)")
    return parser.parse_args()


def main() -> int:
    given = _arguments()
    try:
        with temporary_folder() as scratch:
            return _run(given, scratch)
    except TensetError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(given: argparse.Namespace, scratch: Path) -> int:
    started, contents = time.monotonic(), _contents()
    for_cpus = [name for name, entry in contents["networks"].items() if entry["targets"]]
    known = ["gpu", "launches", *for_cpus, "cuda"]
    counts = sorted({1, *(given.threads or machine.usual_thread_counts())})
    _check(given, contents, known, counts)
    parts = [each for each in known if each in (given.only or known)]
    report, description = Report(given.output), machine.describe()
    report.write(
        {
            "kit": {key: contents[key] for key in ("commit", "seed", "tolerances")},
            "is_complete": False,
            "seconds": None,
            "failures": [],
            "skipped": [],
            "machine": description,
            "launches": [],
            "networks": {},
            "gpu": {},
            "cuda": [],
            "tracebacks": {},
        }
    )
    say(f"{description['cpu']}: {description['cores']} cores, {description['cpus']} CPUs")
    peers = [each for each in dict.fromkeys(given.peers) if is_installed(each)]
    for peer in sorted({*given.peers} - {*peers}):
        report.skip(f"{peer}: it is not installed")
    if parts != ["cuda"] and not machine.c_compiler():
        named = f" called {name!r}" if (name := os.environ.get("CC")) else ""
        report.skip(f"the networks and the launches: there is no C compiler{named}; name one in CC")
        parts = [each for each in parts if each == "cuda"]
    job = Job(
        _KIT, contents, report, scratch, counts, peers, given.target, given.seconds, given.timeout
    )
    for part in parts:
        if part == "launches":
            job.apart(part, measure_launches)
        elif part == "cuda":
            measure_cuda(job)
        elif part == "gpu":
            measure_on_gpu(job)
        else:
            job.apart(part, measure_network, part)
    with report.editing() as results:
        results |= {"is_complete": True, "seconds": time.monotonic() - started}
    failures = len(results["failures"])
    say(f"Wrote {given.output} in {results['seconds']:.0f} s; failures: {failures or 'none'}")
    return 1 if failures else 0


def _contents() -> dict:
    try:
        return json.loads((_KIT / "kit.json").read_text())
    except (OSError, ValueError):
        raise TensetError(f"{_KIT}: has no whole kit.json; pack or copy the kit again") from None


def _check(given: argparse.Namespace, contents: dict, parts: list[str], counts: list[int]) -> None:
    targets = sorted({name for each in contents["networks"].values() for name in each["targets"]})
    if unknown := [each for each in given.only or () if each not in parts]:
        raise TensetError(f"--only: this kit has no {unknown[0]!r}; use {', '.join(parts)}")
    if given.target not in (None, *targets):
        raise TensetError(f"--target: this kit has no {given.target!r}; use {', '.join(targets)}")
    if counts[0] < 1 or counts[-1] > machine.usable_cpus():
        raise TensetError(f"--threads: this machine runs 1 to {machine.usable_cpus()} at once")
    if not (0 < given.seconds < math.inf and 0 < given.timeout <= 1e6):
        raise TensetError("--seconds and --timeout must be above 0, and at most a million")

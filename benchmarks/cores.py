"""Simulated efficiency on many cores, and two real threads while another process keeps a core busy.

Each network is tuned with --threads N, and `tenset bench --simulate-cores N` times each thread's
share alone, which leaves out memory and barriers. Efficiency is the latency of the best one-thread
library, over N times that critical path.

Libraries and results in FOLDER are reused, so a run resumes. Delete one to make it again.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from commands import Results, run_tenset, tuned_library

from tenset.frontend import zoo
from tenset.measure.threads import confined

_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


@dataclass(frozen=True)
class Libraries:
    """Of one network."""

    folder: Path
    network: str  # as tune takes it
    trials: int

    @property
    def name(self) -> str:
        return f"{Path(self.network).stem}-trials{self.trials}"

    def for_threads(self, threads: int) -> Path:
        flags = "--threads", threads, "--n-trials", self.trials
        return tuned_library(self.folder, f"{self.name}-threads{threads}", self.network, *flags)


def simulate(libraries: Libraries, cores: int) -> dict:
    library, baseline = libraries.for_threads(cores), libraries.for_threads(1)
    flags = "--simulate-cores", cores, "--baseline", baseline
    return run_tenset(libraries.folder, "bench", library, *flags).result["simulated"]


@contextmanager
def kept_busy(cpu: int) -> Iterator[None]:
    with confined([cpu]):
        process = subprocess.Popen([sys.executable, "-c", _SPIN, str(os.getpid())])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def two_threads(libraries: Libraries, cpus: Sequence[int], is_busy: bool) -> dict:
    library, flags = libraries.for_threads(2), ("--threads", 2, "--against", libraries.network)
    with confined(cpus), kept_busy(cpus[-1]) if is_busy else nullcontext():
        return run_tenset(libraries.folder, "bench", library, *flags).result


def two_cores() -> list[int]:
    """A CPU of each, or of as many as there are."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    paths = {cpu: Path(siblings.format(cpu)) for cpu in sorted(os.sched_getaffinity(0))}
    by_core = {path.read_text() if path.exists() else cpu: cpu for cpu, path in paths.items()}
    return list(by_core.values())[:2]


def print_simulated(networks: Sequence[Libraries], counts: Sequence[int], results: Results) -> None:
    print("Simulated, without memory or barriers:\n")
    print("| network | cores | one thread | critical path | efficiency | loses most |")
    print("|---|--:|--:|--:|--:|---|")
    for cores in counts:
        for each in networks:
            run = results.get(f"{each.name} on {cores} cores", partial(simulate, each, cores))
            worst = max(run["kernels"], key=lambda x: x["critical_path_ms"] - x["total_ms"] / cores)
            print(
                f"| {Path(each.network).name} | {cores} | {run['one_thread_ms']:.1f} ms "
                f"| {run['critical_path_ms']:.2f} ms | {run['efficiency']:.2f} | {worst['name']} |",
                flush=True,
            )


def print_busy(networks: Sequence[Libraries], results: Results) -> None:
    if len(cpus := two_cores()) < 2:
        return print("This machine has one core, so two threads were not timed")
    print("\nMeasured on two threads and two cores:\n")
    print("| network | one core is | latency | ONNX Runtime | ratio |\n|---|---|--:|--:|--:|")
    for each in networks:
        for state in ("free", "busy"):
            once = partial(two_threads, each, cpus, state == "busy")
            run = results.get(f"{each.name}, a core {state}", once)
            print(
                f"| {Path(each.network).name} | {state} | {run['median_ms']:.1f} ms "
                f"| {run['onnxruntime']['median_ms']:.1f} ms | {run['ratio']:.2f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    add, usual = partial(parser.add_argument, nargs="*"), "default: %(default)s"
    add("networks", default=["resnet_50", "bert_base", "mobilenet_v2"], help=f"or files; {usual}")
    add("--cores", type=int, default=[18, 64], metavar="N", help=usual)
    add("--busy", metavar="NETWORK", help="to time beside a busy core (default: the first)")
    parser.add_argument("--n-trials", type=int, default=0, help=f"for each library; {usual}")
    given = parser.parse_args()
    results = Results(folder := given.folder.resolve())

    def libraries_of(word: str) -> Libraries:
        network = str(Path(word).absolute()) if zoo.is_file_name(word) else word
        return Libraries(folder, network, given.n_trials)

    if given.cores:
        print_simulated([*map(libraries_of, given.networks)], given.cores, results)
    if busy := given.networks[:1] if given.busy is None else given.busy:
        print_busy([*map(libraries_of, busy)], results)


if __name__ == "__main__":
    main()

"""Records featurized for each CPU second: all of `tenset make-dataset`, against Ansor.

Our time includes start-up, task files and writing the dataset. Ansor's is its featurizing alone.
"""

import argparse
import contextlib
import json
import re
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from public_records import TENSET, add_arguments, peer_logs, run_ansor, unpack


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_ours(folder: Path) -> float:
    """Prints the figures, and returns the CPU seconds for a record."""
    command = [*TENSET, "make-dataset", "--min-sample-size", "1", "--json"]
    subprocess.run(
        [*command, "--sample-in-files", "1"], cwd=folder, check=True, capture_output=True
    )  # Numba compiles once after an install
    cpu_seconds, start, peak_bytes = children_cpu_seconds(), time.perf_counter(), 0
    with psutil.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        records = json.load(process.stdout)["records"]
    cpu_seconds = children_cpu_seconds() - cpu_seconds
    print(
        f"tenset: {records} records, {time.perf_counter() - start:.1f} s, "
        f"{1e3 * cpu_seconds / records:.3f} ms of CPU a record, "
        f"{peak_bytes / 1e9:.2f} GB in all processes",
        flush=True,
    )
    return cpu_seconds / records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        logs = unpack(arguments.shared, folder)
        ours = measure_ours(folder)
        if arguments.ansor:
            report = run_ansor(
                arguments,
                "featurize",
                folder / "dataset",
                folder / "features",
                *peer_logs(arguments, logs),
            )
            theirs = float(re.findall(r"([\d.]+) ms of CPU", report)[0]) / 1e3
            print(f"Ansor:  {report.strip()}")
            print(f"{theirs / ours:.1f} times Ansor's records a CPU second")


if __name__ == "__main__":
    main()

"""Records featurized for each CPU second: all of `tenset make-dataset`, against Ansor.

Our time includes start-up, task files and writing the dataset. Ansor's is its featurizing alone.
"""

import argparse
import re
import tempfile
from pathlib import Path

from commands import run_tenset
from public_records import add_arguments, peer_logs, run_ansor, unpack


def measure_ours(folder: Path) -> float:
    """Prints the figures, and returns the CPU seconds for a record."""
    make = "make-dataset", "--min-sample-size", 1
    run_tenset(folder, *make, "--sample-in-files", 1)  # the featurizer compiles once
    (folder / "dataset.pkl").unlink()
    run = run_tenset(folder, *make)
    records = run.result["records"]
    print(
        f"tenset: {records} records, {run.seconds:.1f} s, "
        f"{1e3 * run.cpu_seconds / records:.3f} ms of CPU a record, "
        f"{run.memory_bytes / 1e9:.2f} GB in all processes",
        flush=True,
    )
    return run.cpu_seconds / records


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

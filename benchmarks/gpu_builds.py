"""Build networks for a GPU without trials, and show what nvcc and the check made of them.

    python -m benchmarks.gpu_builds RESULTS.jsonl [--arch sm_90] [--networks NAME ...]

It needs nvcc and no GPU. Each network's row is appended as it ends, and a second run goes on from
there.
"""

import argparse
import json
import time
from pathlib import Path

from benchmarks.kit_parts.networks import options_for
from tenset.backend.cuda.export_source import gpu_kernels
from tenset.frontend import zoo
from tenset.system.files import temporary_folder
from tenset.system.imports import claim_process
from tenset.tuning.progress import Progress
from tenset.tuning.run_log import log_for
from tenset.tuning.strategy import Strategy
from tenset.tuning.tune import tune


def row_for(network: str, architecture: str) -> dict:
    started, progress = time.monotonic(), Progress()
    with temporary_folder() as folder:
        target, output = f"cuda -arch={architecture}", folder / "model.so"
        options = options_for(network, target=target, output=output)
        result, executable = tune(Strategy(options, log_for(options, progress), progress))
    kernels = gpu_kernels(executable)
    return {
        "network": network,
        "arch": architecture,
        "tasks": result.tasks,
        "launches": sum(len(call.kernel.launches) for call in executable.calls),
        "most_registers": max(kernel.registers for kernel in kernels),
        "spilled_bytes": sum(kernel.spilled_bytes for kernel in kernels),
        "max_relative_error": result.max_relative_error,
        "reference": result.reference,
        "ran_on_gpu": result.ran_on_gpu,
        "seconds": round(time.monotonic() - started),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--networks", nargs="+", default=zoo.NAMES, metavar="NAME")
    given = parser.parse_args()
    claim_process()
    given.results.touch()
    rows = [*map(json.loads, given.results.read_text().splitlines())]
    known = {row["network"]: row for row in rows if row["arch"] == given.arch}
    for network in given.networks:
        if network not in known:
            known[network] = row_for(network, given.arch)
            with given.results.open("a") as file:
                print(json.dumps(known[network]), file=file)
        print(*(f"{key}={value}" for key, value in known[network].items()), flush=True)


if __name__ == "__main__":
    main()

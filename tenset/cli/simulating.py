"""`tenset bench --simulate-cores`: a library's critical path, by kernel."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tenset.errors import TensetError
from tenset.report.wording import counted

if TYPE_CHECKING:
    import numpy as np

    from tenset.measure.critical_path import CriticalPath
    from tenset.runtime.library import Library


def check_flags(arguments: argparse.Namespace) -> None:
    if arguments.baseline and not arguments.simulate_cores:
        raise TensetError("--baseline is for a simulation; add --simulate-cores N")
    if arguments.simulate_cores and (arguments.rpc_tracker or arguments.rpc_key):
        raise TensetError("--simulate-cores runs the library here; leave out the --rpc flags")


def simulated(arguments: argparse.Namespace, inputs: "Sequence[np.ndarray]") -> "CriticalPath":
    from tenset.measure.critical_path import critical_path
    from tenset.runtime.library import load

    library = load(arguments.library, 1, arguments.seed)
    baseline = load(arguments.baseline, 1, arguments.seed) if arguments.baseline else None
    if baseline and (problem := _difference(library, baseline, inputs)):
        raise TensetError(
            f"{arguments.baseline}: cannot be the baseline of {arguments.library} ({problem}); "
            "tune the same network with --threads 1"
        )
    return critical_path(library, inputs, arguments.simulate_cores, baseline)


def _difference(library: "Library", baseline: "Library", inputs: "Sequence[np.ndarray]") -> str:
    names = [[port.name for port in x.inputs + x.outputs] for x in (library, baseline)]
    if names[0] != names[1]:
        return "its inputs or outputs have other names"
    shapes = library.output_shapes(*inputs)
    try:
        return "its outputs have other shapes" * (baseline.output_shapes(*inputs) != shapes)
    except TensetError as error:
        return str(error).partition(";")[0]


def report(arguments: argparse.Namespace, path: "CriticalPath") -> dict[str, Any]:
    cores, path_ms = arguments.simulate_cores, path.seconds * 1e3
    kernels: list[dict[str, Any]] = [
        {
            "name": each.name,
            "calls": each.calls,
            "threads": each.threads,
            "critical_path_ms": each.path_seconds * 1e3,
            "total_ms": each.total_seconds * 1e3,
            "balance": each.total_seconds / (cores * each.path_seconds),
        }
        for each in path.kernels
    ]
    print(
        f"\nSimulated on {counted(cores, 'core')}, by timing each thread's share alone. "
        "This leaves out memory and barriers,\nso a real machine will be slower."
    )
    print("   path ms   share  total ms  balance  threads  calls  kernel")
    for each in kernels:
        ms = each["critical_path_ms"]
        print(
            f"{ms:>10.3f}{ms / path_ms:>8.1%}{each['total_ms']:>10.3f}{each['balance']:>9.2f}"
            f"{each['threads']:>9}{each['calls']:>7}  {each['name']}"
        )
    between_ms = path.between_seconds * 1e3
    print(f"{between_ms:>10.3f}{between_ms / path_ms:>8.1%}{'':>37}(between kernels)")
    libraries = arguments.library, arguments.baseline
    best_seconds, best = min(zip(path.one_thread_seconds, libraries, strict=False))
    efficiency = best_seconds / (cores * path.seconds)
    print(f"Simulated critical path: {path_ms:.3f} ms")
    print(f"On one thread: {best_seconds * 1e3:.3f} ms, measured with {best}")
    if arguments.baseline and best != arguments.baseline:
        baseline_ms = path.one_thread_seconds[1] * 1e3
        print(f"The baseline {arguments.baseline} was slower: {baseline_ms:.3f} ms")
    print(f"Simulated efficiency on {counted(cores, 'core')}: {efficiency:.2f}")
    if not arguments.baseline:
        print("A library tuned with --threads 1 may be faster there; name one with --baseline")
    return {
        "cores": cores,
        "critical_path_ms": path_ms,
        "one_thread_ms": best_seconds * 1e3,
        "one_thread_library": str(best),
        "efficiency": efficiency,
        "leaves_out": ["memory", "barriers"],
        "between_kernels_ms": between_ms,
        "runs": path.runs,
        "kernels": kernels,
    }

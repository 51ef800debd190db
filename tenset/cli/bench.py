"""`tenset bench`: time an exported library, alone or in turns with ONNX Runtime."""

import argparse
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tenset.cli.elsewhere import add_rpc_arguments, rpc_servers
from tenset.cli.values import at_least
from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.measure.timing import PROFILED_RUNS, WANTED_RUNS, NoiseWatch, time_in_turns

if TYPE_CHECKING:
    import numpy as np
    import onnx

    from tenset.measure.check import Check, Comparison
    from tenset.runtime.manifest import Manifest

_LEAST_SECONDS, _MOST_SECONDS = 1.0, 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("library", type=Path, help="a file that 'tenset tune --output' wrote")
    add(
        "--threads",
        type=at_least(1),
        metavar="N",
        help="default: the least of physical cores, affinity and cgroup quota",
    )
    add(
        "--against",
        metavar="NETWORK",
        help="an ONNX file or a built-in network, to run in ONNX Runtime and compare with",
    )
    add("--example-input", type=Path, metavar="FILE", help=".npz or .npy (default: random inputs)")
    add("--profile", action="store_true", help="show the time of each kernel")
    add("--seed", type=at_least(0), default=0, metavar="N", help="of random inputs (default: 0)")
    add_rpc_arguments(parser)


class _Timings(NamedTuple):
    threads: int
    samples: list[list[float]]  # ours, and ONNX Runtime's if it ran on the same machine
    noise: str
    comparison: "Comparison | None"
    profiles: list[list[float]]


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.runtime.library import manifest_of

    manifest = manifest_of(arguments.library)
    is_remote = arguments.rpc_tracker is not None or arguments.rpc_key is not None
    threads, samples, noise, comparison, profiles = (_on_server if is_remote else _here)(
        arguments, manifest
    )
    print(f"{arguments.library}, threads: {threads}" + ", on an RPC server" * is_remote)
    print(f"{'':<14}{'median ms':>11}{'p90 ms':>11}{'p99 ms':>11}{'runs':>9}")
    result = {"threads": threads, **_report_latency("tenset", samples[0]), "noisy": bool(noise)}
    if len(samples) > 1:
        peer = _report_latency("ONNX Runtime", samples[1])
        ratio = result["median_ms"] / peer["median_ms"]
        verdict = "slower than" if ratio > 1 else "faster than"
        print(f"Ratio: {ratio:.2f} times its latency, so tenset is {verdict} ONNX Runtime")
        result |= {"onnxruntime": peer, "ratio": ratio}
    if noise:
        print(noise)
    if comparison:
        error, reference, unchecked = comparison
        if error is not None:
            print(
                f"Largest difference in output: {error:.1e} of the largest value, from {reference}"
            )
        if unchecked:
            print(comparison.gap)
        result |= {
            "max_relative_error": error,
            "reference": reference,
            "unchecked_outputs": unchecked,
        }
    if arguments.profile:
        result["kernels"] = _report_profile(manifest.calls, profiles)
    return result


def _here(arguments: argparse.Namespace, manifest: "Manifest") -> _Timings:
    from tenset.runtime.library import load

    library = load(arguments.library, arguments.threads)
    inputs, check = _example(arguments, manifest, library.threads)
    ours = functools.partial(library, *inputs)
    outputs = ours() if len(library.outputs) != 1 else [ours()]
    rivals: list[Callable[[], Any]] = [ours]
    comparison = _compare(arguments, manifest, check, outputs) if check else None
    if check and (peer := check.peer()):
        rivals.append(functools.partial(peer, check.inputs))
    watch = NoiseWatch()
    samples = time_in_turns(rivals, _seconds_to_spend(ours))
    noise = watch.complaint(samples)
    runs = (library.profile(*inputs) for _ in range(PROFILED_RUNS * arguments.profile))
    profiles = [[each for _, each in run] for run in runs]
    return _Timings(library.threads, samples, noise, comparison, profiles)


def _on_server(arguments: argparse.Namespace, manifest: "Manifest") -> _Timings:
    from tenset.runtime.elf import read_elf

    library, seconds = arguments.library.absolute(), (_LEAST_SECONDS, _MOST_SECONDS)
    inputs, check = _example(arguments, manifest, 0)
    with rpc_servers(arguments, None) as servers, library.open("rb") as file:
        assert servers
        if (architecture := read_elf(file).architecture) != servers.architecture:
            raise TensetError(
                f"{arguments.library}: is built for {architecture}, and the server is "
                f"{servers.architecture}; name another --rpc-key, or export it for that server"
            )
        threads = arguments.threads or servers.cores
        run = servers.use(lambda server: server.run_network(library, inputs, threads, seconds))
    comparison = _compare(arguments, manifest, check, run.outputs) if check else None
    noise = NoiseWatch().complaint([run.samples], is_here=False)
    return _Timings(threads, [run.samples], noise, comparison, run.profiles)


def _compare(
    arguments: argparse.Namespace, library: "Manifest", check: "Check", outputs: Any
) -> "Comparison":
    from tenset.measure.reference import TOLERANCE

    if (comparison := check.compare(outputs, [port.name for port in library.outputs])).fails:
        raise TensetError(
            f"{arguments.library}: its outputs differ from those of {arguments.against} by "
            f"{comparison.error:.2g} of the largest value, and {TOLERANCE} is allowed; "
            "check that it was exported from this network, with these weights"
        )
    return comparison


def _example(
    arguments: argparse.Namespace, library: "Manifest", threads: int
) -> "tuple[list[np.ndarray], Check | None]":
    """The inputs, and with --against what the outputs are held to."""
    from tenset.measure.reference import example_inputs

    example = library.inputs, arguments.example_input, arguments.seed, library.index_limits
    if arguments.against is None:
        return example_inputs(*example), None
    from tenset.frontend.source import ModelSource
    from tenset.measure.check import Check

    model = _find_model(name := arguments.against, library)
    source = (
        ModelSource.of_file(model, name)
        if isinstance(model, Path)
        else ModelSource(name, lambda: model)
    )
    check = Check(source, threads, print)
    for role, ports, names in zip(
        ("inputs", "outputs"), (library.inputs, library.outputs), check.port_names(), strict=True
    ):
        if (ours := [port.name for port in ports]) != names:
            raise TensetError(
                f"{arguments.against}: its {role} are {names}, and the library's are {ours}; "
                "name the network that the library was exported from"
            )
    check.use_example(*example)
    return list(check.inputs.values()), check


def _find_model(against: str, library: "Manifest") -> "Path | onnx.ModelProto":
    if Path(against).is_file():
        return Path(against)
    if zoo.is_file_name(against):
        raise TensetError(f"{against}: no such file; name an ONNX file or a built-in network")
    # A built-in network's shape is its input's, or for a generator its output's.
    rank = len(zoo.default_shape(against))
    shapes = (port.shape for port in library.inputs + library.outputs if len(port.shape) == rank)
    return zoo.build(against, input_shape=next(shapes, None))


def _seconds_to_spend(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return min(max((time.perf_counter() - start) * WANTED_RUNS, _LEAST_SECONDS), _MOST_SECONDS)


def _report_latency(name: str, seconds: list[float]) -> dict[str, Any]:
    import numpy as np

    median, p90, p99 = (np.percentile(seconds, [50, 90, 99]) * 1e3).tolist()
    print(f"{name:<14}{median:>11.3f}{p90:>11.3f}{p99:>11.3f}{len(seconds):>9}")
    return {"median_ms": median, "p90_ms": p90, "p99_ms": p99, "runs": len(seconds)}


def _report_profile(names: Sequence[str], profiles: list[list[float]]) -> list[dict[str, Any]]:
    """Each kernel's calls added up, the slowest first. A call's time is its median."""
    times_ms = defaultdict(list)
    for name, *seconds in zip(names, *profiles, strict=True):
        times_ms[name].append(statistics.median(seconds) * 1e3)
    rows = sorted(((sum(ms), len(ms), name) for name, ms in times_ms.items()), reverse=True)
    whole_ms = sum(total_ms for total_ms, _, _ in rows) or 1
    print(f"\n{'total ms':>10}{'share':>8}{'calls':>7}  kernel")
    for total_ms, calls, name in rows:
        print(f"{total_ms:>10.3f}{total_ms / whole_ms:>8.1%}{calls:>7}  {name}")
    return [{"name": name, "calls": calls, "total_ms": total_ms} for total_ms, calls, name in rows]

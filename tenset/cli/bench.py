"""`tenset bench`: time an exported library, alone or in turns with ONNX Runtime."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenset.cli import profiling, serving, simulating
from tenset.cli.flags import add_file, add_list, add_number, add_rpc, add_seed, add_threads
from tenset.cli.printing import LATENCY_COLUMNS, note, print_latency
from tenset.cli.values import named_shape
from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.runtime.cores import runnable_threads

if TYPE_CHECKING:
    import numpy as np
    import onnx

    from tenset.measure.check import Check, Comparison
    from tenset.runtime.manifest import Manifest

    Examples = list[list[np.ndarray]]

_SECONDS = 1.0, 10.0  # the least and the most to time each for
_BRIEF_SECONDS = 0.5, 0.5  # where other figures are the point
_NO_LIMIT = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("library", type=Path, help="a .so or .whl that 'tenset tune --output' wrote")
    add_threads(parser)
    add("--cpus", type=_cpu_list, metavar="LIST", help="run on these alone, such as 0-17 or 0,2,4")
    add(
        "--against",
        metavar="NETWORK",
        help="an ONNX file or a built-in network, to run in ONNX Runtime and compare with",
    )
    help = ".npz or .npy; with --callers, several or a folder of them (default: random)"
    add_file(parser, "--example-input", help, action="append")
    help = "for a library with open sizes (default: those that it was tuned for)"
    add_list(parser, "--input-shape", "NAME=SHAPE", help, type=partial(named_shape, least=0))
    add_number(parser, "--batch-size", "likewise")
    add_number(parser, "--callers", "also give throughput and latency with N callers at once")
    add("--profile", action="store_true", help="show each kernel's time, and what bounds it")
    help = "also time each of N threads' shares alone, and show the critical path by kernel"
    add_number(parser, "--simulate-cores", help)
    help = "for its efficiency: the same network, tuned with --threads 1"
    add_file(parser, "--baseline", help, "LIBRARY")
    add_seed(parser, "of random inputs")
    add_rpc(parser)


def _cpu_list(text: str) -> list[int]:
    ranges = [re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip()) for part in text.split(",")]
    parts = [range(int(each[1]), int(each[2] or each[1]) + 1) if each else () for each in ranges]
    if not all(parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of CPUs such as 0-17 or 0,2,4")
    return [cpu for part in parts for cpu in part]


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.backend.wheel import library_in
    from tenset.measure.threads import confined
    from tenset.runtime.cpus import checked_cpus

    simulating.check_flags(arguments)
    serving.check_flags(arguments)
    if arguments.cpus and (arguments.rpc_tracker or arguments.rpc_key):
        raise TensetError("--cpus names this machine's; start the RPC server under taskset instead")
    cpus, given = arguments.cpus and checked_cpus(arguments.cpus), arguments.library
    with confined(cpus), library_in(given) as arguments.library:
        return _bench(arguments, cpus, given)


def _bench(arguments: argparse.Namespace, cpus: Sequence[int] | None, name: Path) -> dict[str, Any]:
    from tenset.measure.device import DeviceOptions
    from tenset.measure.devices import open_device
    from tenset.measure.network import NetworkJob, Runner
    from tenset.runtime.library import load

    manifest = _chosen_build(arguments)
    if manifest.is_for_gpu and arguments.simulate_cores:
        raise TensetError(
            f"{name}: runs on a GPU, which has no cores to simulate; leave the flag out"
        )
    examples = _given_examples(arguments, manifest)
    options = DeviceOptions(
        threads=arguments.threads, rpc_tracker=arguments.rpc_tracker, rpc_key=arguments.rpc_key
    )
    with open_device(options, note) as device:
        inputs, check = _example(arguments, manifest, examples, device.threads)

        def judge(outputs: Any, *_: object) -> "Comparison | None":
            return _compare(arguments, manifest, check, outputs) if check else None

        def try_inputs(runner: Runner) -> None:
            try:
                runner.run(inputs)
            except TensetError as error:
                advice = "; these inputs were made up, so give real ones with --example-input"
                raise TensetError(f"{error}{advice * (not arguments.example_input)}") from None

        job = NetworkJob(
            arguments.library, None, inputs, judge, check, _SECONDS, arguments.profile, cpus=cpus
        )
        if arguments.simulate_cores or arguments.callers:
            job = replace(job, seconds=_BRIEF_SECONDS)
        timed = device.run_network(replace(job, before=try_inputs) if manifest.is_open else job)
    path = simulating.simulated(arguments, inputs) if arguments.simulate_cores else None
    sizes = _report_sizes(manifest, inputs)
    print(f"{name}, on {timed.place}")
    print(f"{'':<14}{LATENCY_COLUMNS}")
    latency = print_latency("tenset", timed.samples)
    result = {"threads": device.threads, **latency, "noisy": bool(timed.noise), **sizes}
    if timed.peer_samples:
        peer = print_latency("ONNX Runtime", timed.peer_samples)
        ratio = latency["median_ms"] / peer["median_ms"]
        verdict = "slower than" if ratio > 1 else "faster than"
        print(
            f"Ratio: {ratio:.2f} times its latency, so tenset is {verdict} ONNX Runtime"
            + " on the CPU" * manifest.is_for_gpu
        )
        result |= {"onnxruntime": peer, "ratio": ratio}
    if timed.noise:
        print(timed.noise)
    if comparison := timed.comparison:
        if comparison.excuse:
            print(comparison.excuse)
        if comparison.error is not None:
            print(
                f"Largest difference in output: {comparison.error:.1e} of the largest value, "
                f"from {comparison.reference}"
            )
        if comparison.unchecked:
            print(comparison.gap)
        result |= {
            "max_relative_error": comparison.error,
            "reference": comparison.reference,
            "unchecked_outputs": comparison.unchecked,
        }
    if arguments.profile:
        cores = device.threads if arguments.rpc_tracker else runnable_threads(device.threads)
        cores = 1 if manifest.is_for_gpu else cores  # its peaks are the whole device's
        result["kernels"] = profiling.report(manifest, inputs, timed.profiles, cores)
    if arguments.callers:
        library, seconds = load(arguments.library, device.threads, cpus=cpus), min(timed.samples)
        mix = examples or [inputs]
        result["callers"] = serving.report(library, arguments.callers, mix, check, seconds)
    if cpus:
        result["cpus"] = list(cpus)
    if path:
        result["simulated"] = simulating.report(arguments, path)
    return result


def _chosen_build(arguments: argparse.Namespace) -> "Manifest":
    from tenset.runtime.library import builds_of, load

    first, *others = builds_of(arguments.library)
    if others and not arguments.rpc_tracker:
        first = load(arguments.library)._manifest
        print(f'Of {1 + len(others)} targets, this CPU runs "{first.target}"')
    elif others and arguments.profile:
        raise TensetError(
            f"{arguments.library}: has several targets, and an RPC server does not say which it "
            "runs; leave out --profile, or run bench on that machine"
        )
    return first


def _compare(
    arguments: argparse.Namespace, library: "Manifest", check: "Check", outputs: Any
) -> "Comparison":
    if (comparison := check.compare(outputs, [port.name for port in library.outputs])).fails:
        from tenset.measure.mismatch import quantized_library, without_incomparable

        second = (
            quantized_library(check, outputs, library)
            if check.may_flip
            else without_incomparable(check, outputs, library.input_values)
        )
        comparison = second or comparison
    if comparison.fails:
        advice = "check that it was exported from this network, with these weights"
        if library.constants_digest and not check.may_flip:
            advice = "it is quantized, so name the quantized file: NAME.int8.onnx or .int4.onnx"
        elif check.may_flip:
            advice += ", scales and zero points"
        raise TensetError(
            f"{arguments.library}: its outputs differ from those of {arguments.against} by "
            f"{comparison.error:.2g} of the largest value, and {comparison.tolerance} is allowed; "
            f"{advice}"
        )
    return comparison


def _example(
    arguments: argparse.Namespace, library: "Manifest", examples: "Examples", threads: int
) -> "tuple[list[np.ndarray], Check | None]":
    """The inputs, and with --against what the outputs are held to."""
    inputs = examples[0] if examples else _made_up_inputs(arguments, library)
    if arguments.against is None:
        return inputs, None
    from tenset.frontend.ports import fixed_values
    from tenset.frontend.source import ModelSource
    from tenset.measure.check import Check

    model = _find_model(name := arguments.against, library)
    source = (
        ModelSource.of_file(model, name)
        if isinstance(model, Path)
        else ModelSource(name, lambda: model)
    )
    values = library.input_values
    fixed = fixed_values(source.load().graph, name, values) if values else {}
    check = Check(source, threads, print, fixed)
    for role, ports, names in zip(
        ("inputs", "outputs"), (library.inputs, library.outputs), check.port_names(), strict=True
    ):
        if (ours := [port.name for port in ports]) != names:
            raise TensetError(
                f"{arguments.against}: its {role} are {names}, and the library's are {ours}; "
                "name the network that the library was exported from"
            )
    if library.is_open or arguments.example_input:
        check.use({port.name: array for port, array in zip(library.inputs, inputs, strict=True)})
    else:
        check.use_example(library.inputs, None, arguments.seed, library.index_limits)
    return list(check.inputs.values()), check


def _given_examples(arguments: argparse.Namespace, library: "Manifest") -> "Examples":
    from tenset.measure.reference import example_files, given_inputs
    from tenset.runtime.library import load

    files = [file for each in arguments.example_input or () for file in example_files(each)]
    if files[1:] and not arguments.callers:
        raise TensetError("bench times one input; give --example-input once, or add --callers N")
    if files and (arguments.input_shape or arguments.batch_size):
        raise TensetError(
            "--example-input has its own sizes; leave out --input-shape and --batch-size"
        )
    examples = [given_inputs(library.inputs, file, library.input_values) for file in files]
    if examples[1:]:  # so that an error names the one at fault
        model = load(arguments.library)
        for file, inputs in zip(files, examples, strict=True):
            try:
                model(*inputs)
            except TensetError as error:
                raise TensetError(f"{file}: {error}") from None
    return examples


def _made_up_inputs(arguments: argparse.Namespace, library: "Manifest") -> "list[np.ndarray]":
    from tenset.measure.recipe import inputs_for, shapes_for
    from tenset.measure.reference import example_inputs

    sizes = dict(arguments.input_shape), arguments.batch_size
    try:
        if library.is_open:
            return inputs_for(library, *sizes, arguments.seed)
        shapes_for(library, *sizes)  # they must be its own
    except TensetError as error:
        raise TensetError(f"{arguments.library}: {error}") from None
    return example_inputs(library.inputs, None, arguments.seed, library.index_limits)


def _report_sizes(library: "Manifest", inputs: "Sequence[np.ndarray]") -> dict[str, Any]:
    from tenset.measure.open_axes import describe_shapes

    def word(size: int | str, low: int, high: int) -> str:
        is_limited = isinstance(size, str) and (low > 1 or high < _NO_LIMIT)
        return f"{size}({low}..{high if high < _NO_LIMIT else ''})" if is_limited else str(size)

    ports, shapes = library.inputs, [array.shape for array in inputs]
    if sizes := describe_shapes(ports, shapes):
        ranges = (zip(port.shape, library.ranges[port.name], strict=True) for port in ports)
        words = [tuple(word(size, *ends) for size, ends in each) for each in ranges]
        print(f"Open sizes: {describe_shapes(ports, words)}\nTimed at {sizes}")
    return {"input_shapes": {port.name: list(x) for port, x in zip(ports, shapes, strict=True)}}


def _find_model(against: str, library: "Manifest") -> "Path | onnx.ModelProto":
    if Path(against).is_file():
        return Path(against)
    if zoo.is_file_name(against):
        raise TensetError(f"{against}: no such file; name an ONNX file or a built-in network")
    # A built-in network's shape is its input's, or for a generator its output's.
    rank = len(zoo.default_shape(against))
    shapes = (port.shape for port in library.inputs + library.outputs if len(port.shape) == rank)
    return zoo.build(against, input_shape=next(shapes, None))

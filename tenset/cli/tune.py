"""`tenset tune`: tune a network, check it, time it and export it."""

import argparse
from dataclasses import asdict
from typing import Any

from tenset.api.compile import CHOICES, compile
from tenset.cli.flags import (
    add_file,
    add_list,
    add_number,
    add_rpc,
    add_seed,
    add_target_host,
    add_threads,
)
from tenset.cli.values import at_least, extent, named_extents, named_number, seconds
from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.learning.models.kinds import MODELS, UNTAUGHT
from tenset.tuning.options import DEFAULT_TRIALS

_OWN_FLAGS = ("command", "json", "network", "verbose")  # the rest are `compile`'s arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("network")
    help = "an ONNX file, a built-in network, or 'all' of those"
    group.add_argument("--network", required=True, help=help)
    help = "a size, or a range such as 1..32 (default: open; 1 for built-in networks)"
    group.add_argument("--batch-size", type=extent, metavar="N", help=help)
    help = "fix or limit an input's open sizes, such as x=1,3,224,224 or ids=1..32,1..512"
    add_list(group, "--input-shape", "NAME=SHAPE", help, type=named_extents)
    help = "fix a scalar input, such as sr=16000"
    add_list(group, "--input-value", "NAME=V", help, type=named_number)
    help = (
        ".npz or .npy, or a folder of them, to tune for, check on and calibrate on; "
        "may be repeated (default: random inputs)"
    )
    add_file(group, "--example-input", help, action="append", default=[])
    add_file(group, "--output", "export the network: model.so, with model.h; or a wheel, model.whl")

    group = parser.add_argument_group("quantizing")
    help = "write NAME.int8.onnx or NAME.int4.onnx, and tune that; int8 calibrates on the examples"
    group.add_argument("--quantize", choices=CHOICES["quantize"], help=help)
    help = "nodes not to quantize, by name or by a pattern such as '*/head/*'"
    add_list(group, "--keep-float", "NODE", help)

    group = parser.add_argument_group("machine")
    help = 'such as "llvm -mcpu=skylake-avx512" or "cuda -arch=sm_90" (default: this CPU)'
    group.add_argument("--target", help=help)
    help = "several CPUs for one library, such as x86-64-v3 x86-64-v4"
    add_list(group, "--targets", "CPU", help)
    add_target_host(group)
    add_threads(group)

    group = parser.add_argument_group("search")
    add = group.add_argument
    usual = f"{DEFAULT_TRIALS}, or as many as --time-budget allows"
    help = f"programs to measure; 0 trusts the cost model (default: {usual})"
    add_number(group, "--n-trials", help, least=0)
    help = "the most for any one task; with it, --n-trials has no default"
    add_number(group, "--trials-per-task", help)
    add("--time-budget", type=seconds, metavar="TIME", help="for the whole command, such as 2m")
    learners = ", ".join(name for name in MODELS if name not in UNTAUGHT)
    add(
        "--cost-model",
        metavar="NAME",
        help=f"{learners} or module:Class, which learn as they go; NAME-no-update, which does "
        "not; analytical; or random "
        "(default: xgb-no-update, or the kind in --load-model, without updates)",
    )
    help = "for NAME-no-update the default is ./NAME.pkl, and for xgb else the shipped model"
    add_file(group, "--load-model", help)
    help = "adapt a trained model to this machine, from when half of the tasks have trials"
    add("--transfer-tune", action="store_true", help=help)
    add_number(group, "--num-measure-per-iter", "the largest batch", default=64)
    help = "leave a task after this many trials without a gain (default: -1, never)"
    add("--early-stopping", type=at_least(-1), default=-1, metavar="N", help=help)
    help = "random also tries mixes of finalists in the whole network"
    add("--search-type", choices=CHOICES["search_type"], default="default", help=help)
    add("--build-timeout", type=seconds, default=10, metavar="TIME", help="default: 10s")
    add("--run-timeout", type=seconds, default=25, metavar="TIME", help="default: 25s")
    add_seed(group)

    add = parser.add_argument_group("templates").add_argument
    help = "search AutoTVM-style templates for conv2d, dense and batch matmul, not sketches"
    add("--tuner", choices=CHOICES["tuner"], help=help)
    help = "then choose layouts for the whole network (default: each kernel's own best)"
    add("--graph-tuner", choices=CHOICES["graph_tuner"], help=help)

    add_rpc(parser)

    group = parser.add_argument_group("log")
    add = group.add_argument
    help = "default: NETWORK-B1-llvm.json; if it exists, a fresh run takes the next number"
    add_file(group, "--log-file", help)
    help = "start from the best programs of these logs, tenset's, Ansor's or AutoTVM's"
    add_list(group, "--load-log", "FILE", help)
    add("--continue-tuning", action="store_true", help="go on with the newest log up to --n-trials")
    add("--eval-only", action="store_true", help="build the newest log's winners, without a search")
    add_number(group, "--n-lines", "read only the log's first N records")
    help = "append the measured latency here (default: results.tsv)"
    add_file(group, "--result-file", help, default="results.tsv")
    help = "0: the result alone, 1: progress (default), 2: every trial"
    add("--verbose", type=at_least(0), default=1, const=2, nargs="?", metavar="LEVEL", help=help)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.cli.tune_display import Display

    network = arguments.network
    names = [network] if zoo.is_file_name(network) else zoo.resolve(network)
    if len(names) > 1 and (
        arguments.output or arguments.log_file or arguments.input_shape or arguments.example_input
    ):
        raise TensetError(
            "--output, --log-file, --input-shape and --example-input are for one "
            "network; name one instead of 'all'"
        )
    flags = {name: value for name, value in vars(arguments).items() if name not in _OWN_FLAGS}
    flags["input_shape"], results = dict(arguments.input_shape), {}
    flags["input_value"] = dict(arguments.input_value)
    for name in names:
        try:
            with Display(arguments.verbose) as display:
                results[name] = asdict(compile(name, **flags, progress=display.show))
        except KeyboardInterrupt:
            has_log = arguments.n_trials != 0 and not arguments.eval_only
            advice = "; add --continue-tuning to go on from the log" * has_log
            raise KeyboardInterrupt(f"interrupted{advice}") from None
    return results[names[0]] if len(names) == 1 else {"networks": results}

"""`tenset tune`: tune a network, check it, time it and export it."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tenset.api.compile import CHOICES, compile
from tenset.cli.elsewhere import add_rpc_arguments
from tenset.cli.values import at_least, named_shape, seconds
from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.tuning.options import DEFAULT_TRIALS

_OWN_FLAGS = ("command", "json", "network", "verbose")  # the rest are `compile`'s arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("network").add_argument
    add("--network", required=True, help="an ONNX file, a built-in network, or 'all' of those")
    add("--batch-size", type=at_least(1), metavar="N", help="built-in networks default to 1")
    add(
        "--input-shape",
        type=named_shape,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=SHAPE",
        help="fix an input's shape, such as x=1,3,224,224",
    )
    add(
        "--example-input",
        type=Path,
        metavar="FILE",
        help=".npz or .npy to check the outputs on (default: random inputs)",
    )
    add("--output", type=Path, metavar="FILE", help="export the network as a library, model.so")

    add = parser.add_argument_group("machine").add_argument
    add("--target", help='such as "llvm -mcpu=skylake-avx512" (default: this CPU)')
    add("--target-host", help="TenSet's flag; on a CPU the target is its own host")
    add(
        "--threads",
        type=at_least(1),
        metavar="N",
        help="default: the least of physical cores, affinity and cgroup quota",
    )

    add = parser.add_argument_group("search").add_argument
    add(
        "--n-trials",
        type=at_least(0),
        metavar="N",
        help=f"programs to measure; 0 trusts the cost model (default: {DEFAULT_TRIALS}, or as "
        "many as --time-budget allows)",
    )
    add(
        "--trials-per-task",
        type=at_least(1),
        metavar="N",
        help="the most for any one task; with it, --n-trials has no default",
    )
    add("--time-budget", type=seconds, metavar="TIME", help="for the whole command, such as 2m")
    add(
        "--cost-model",
        metavar="NAME",
        help="xgb, mlp, lgbm or module:Class, which learn as they go; NAME-no-update, which does "
        "not; or random (default: xgb-no-update, or the kind in --load-model, without updates)",
    )
    add(
        "--load-model",
        type=Path,
        metavar="FILE",
        help="for NAME-no-update the default is ./NAME.pkl, and for xgb else the shipped model",
    )
    add(
        "--transfer-tune",
        action="store_true",
        help="adapt a trained model to this machine, from when half of the tasks have trials",
    )
    add(
        "--num-measure-per-iter",
        type=at_least(1),
        default=64,
        metavar="N",
        help="the largest batch (default: 64)",
    )
    add(
        "--early-stopping",
        type=at_least(-1),
        default=-1,
        metavar="N",
        help="leave a task after this many trials without a gain (default: -1, never)",
    )
    add(
        "--search-type",
        choices=CHOICES["search_type"],
        default="default",
        help="random also tries mixes of finalists in the whole network",
    )
    add("--build-timeout", type=seconds, default=10, metavar="TIME", help="default: 10s")
    add("--run-timeout", type=seconds, default=25, metavar="TIME", help="default: 25s")
    add("--seed", type=at_least(0), default=0, metavar="N", help="default: 0")

    add = parser.add_argument_group("templates").add_argument
    add(
        "--tuner",
        choices=CHOICES["tuner"],
        help="search AutoTVM-style templates for conv2d, dense and batch matmul, not sketches",
    )
    add(
        "--graph-tuner",
        choices=CHOICES["graph_tuner"],
        help="then choose layouts for the whole network (default: each kernel's own best)",
    )

    add_rpc_arguments(parser)

    add = parser.add_argument_group("log").add_argument
    add(
        "--log-file",
        type=Path,
        metavar="FILE",
        help="default: NETWORK-B1-llvm.json; if it exists, a fresh run takes the next number",
    )
    add(
        "--load-log",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="start from the best programs of these logs, tenset's, Ansor's or AutoTVM's",
    )
    add("--continue-tuning", action="store_true", help="go on with the newest log up to --n-trials")
    add("--eval-only", action="store_true", help="build the newest log's winners, without a search")
    add("--n-lines", type=at_least(1), metavar="N", help="read only the log's first N records")
    add(
        "--result-file",
        type=Path,
        default=Path("results.tsv"),
        metavar="FILE",
        help="append the measured latency here (default: results.tsv)",
    )
    add(
        "--verbose",
        type=at_least(0),
        default=1,
        const=2,
        nargs="?",
        metavar="LEVEL",
        help="0: the result alone, 1: progress (default), 2: every trial",
    )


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
    for name in names:
        try:
            with Display(arguments.verbose) as display:
                results[name] = asdict(compile(name, **flags, progress=display.show))
        except KeyboardInterrupt:
            raise KeyboardInterrupt(
                "interrupted; add --continue-tuning to go on from the log"
            ) from None
    return results[names[0]] if len(names) == 1 else {"networks": results}

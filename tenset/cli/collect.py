"""`tenset collect`: dump tasks and programs and measure them, for a given time."""

import argparse
import time
from typing import Any

from tenset.cli import collecting
from tenset.cli.flags import add_seed
from tenset.cli.values import seconds
from tenset.errors import TensetError
from tenset.frontend import zoo

_BATCH = 16  # the budget is looked at between batches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--time-budget", type=seconds, default=1800, metavar="TIME", help="default: 30m")
    add("--network", nargs="+", help="default: the task files that are there, else all networks")
    add_seed(parser)
    collecting.add_device_arguments(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    deadline = time.monotonic() + arguments.time_budget
    names = [name for word in arguments.network or ["all"] for name in zoo.resolve(word)]

    from tenset.learning.models.table import load_model, shipped_model_path
    from tenset.records.catalog import catalog_for
    from tenset.records.folders import NETWORK_INFO
    from tenset.records.task_file import SUFFIX
    from tenset.tuning.collect import jobs_to_collect
    from tenset.tuning.dump import all_tasks, dump_networks
    from tenset.tuning.remeasure import Remeasurer

    model = load_model(shipped_model_path())
    with collecting.device_named(arguments, collecting.BUILD_TIMEOUT_SECONDS) as device:
        machine = device.target, device.threads
        files = [] if arguments.network else sorted(NETWORK_INFO.glob(f"*{SUFFIX}"))
        files = files or list(
            dump_networks([(name, zoo.default_shape(name)) for name in names], *machine)
        )
        remeasurer = Remeasurer(device, catalog_for([], files), _BATCH)
        jobs = jobs_to_collect(
            all_tasks(files), remeasurer, *machine, model, arguments.seed, deadline
        )
        result = collecting.follow(remeasurer, jobs)
    if not result["records"] and time.monotonic() > deadline:
        raise TensetError("--time-budget ran out before the first measurement; give it more time")
    return result

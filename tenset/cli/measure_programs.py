"""`tenset measure-programs`: measure dumped programs on this machine."""

import argparse
from typing import Any

from tenset.cli import collecting
from tenset.cli.flags import add_number, add_target_host
from tenset.cli.values import at_least, seconds
from tenset.errors import TensetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    collecting.add_device_arguments(parser)
    collecting.add_range_arguments(parser)
    add = parser.add_argument
    add("--step-idx", type=at_least(1), default=1, metavar="N", help="take every N-th task")
    add_number(parser, "--batch-size", "programs that are timed in turns", default=128)
    add(
        "--build-timeout",
        type=seconds,
        default=collecting.BUILD_TIMEOUT_SECONDS,
        metavar="TIME",
        help="for one program (default: %(default)ss)",
    )
    add_target_host(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.records.catalog import catalog_for
    from tenset.records.folders import TO_MEASURE_PROGRAMS, find_logs

    if not TO_MEASURE_PROGRAMS.is_dir():
        raise TensetError(
            f"{TO_MEASURE_PROGRAMS}: no such folder; run 'tenset dump-programs' first"
        )
    files = collecting.in_range(find_logs([TO_MEASURE_PROGRAMS]), arguments)[:: arguments.step_idx]
    catalog = catalog_for(files)
    for problem in catalog.problems:
        print(problem)

    from tenset.tuning.remeasure import Remeasurer

    with collecting.device_named(arguments, arguments.build_timeout) as device:
        remeasurer = Remeasurer(device, catalog, arguments.batch_size)
        jobs = (job for file in files for job in remeasurer.jobs_of(file))
        return collecting.follow(remeasurer, jobs)

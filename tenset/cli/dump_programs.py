"""`tenset dump-programs`: write random programs for each task, to be measured later."""

import argparse
from typing import Any

from tenset.cli.collecting import (
    add_machine_arguments,
    add_range_arguments,
    in_range,
    machine_named,
)
from tenset.cli.flags import add_number, add_seed
from tenset.report.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_range_arguments(parser)
    add_number(parser, "--size", "programs for each task, where it has that many", default=4000)
    add_seed(parser)
    add_machine_arguments(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tqdm import tqdm

    from tenset.learning.models.table import new_model
    from tenset.records.folders import TO_MEASURE_PROGRAMS
    from tenset.tuning.dump import all_tasks, dump_programs

    tasks = in_range(all_tasks(), arguments)
    target, threads = machine_named(arguments)
    model = new_model("random", arguments.seed)
    added = sum(
        dump_programs(task, arguments.size, 0, target, threads, model, arguments.seed)
        for task in tqdm(tasks, unit=" tasks", disable=None)
    )
    print(
        f"Added {counted(added, 'program')} for {counted(len(tasks), 'task')} "
        f"to {TO_MEASURE_PROGRAMS}"
    )
    return {"programs": added, "tasks": len(tasks)}

"""`tenset dump-network-info`: write the built-in networks' task files."""

import argparse
from typing import Any

from tenset.cli.collecting import add_machine_arguments, machine_named
from tenset.cli.flags import add_number
from tenset.frontend import zoo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--network", nargs="+", default=["all"], help="default: all")
    add_number(parser, "--batch-size", "default: TenSet's three for each network", nargs="+")
    add_machine_arguments(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    networks = [
        (name, shape)
        for word in arguments.network
        for name in zoo.resolve(word)
        for shape in zoo.dataset_shapes(name, arguments.batch_size)
    ]

    from tqdm import tqdm

    from tenset.tuning.dump import all_tasks, dump_networks

    dumped = dump_networks(networks, *machine_named(arguments))
    files = list(tqdm(dumped, total=len(networks), unit=" networks", disable=None))
    tasks = len(all_tasks(files))
    print(f"{len(files)} task files with {tasks} tasks in {files[0].parent}")
    return {"task_files": len(files), "tasks": tasks}

"""tenset network2measure-records: gather a network's records into one log."""

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tenset.cli.estimate_latency import is_usual, same_network
from tenset.cli.flags import TENSETS_MACHINE, add_file, add_number
from tenset.cli.printing import print_skipped
from tenset.errors import TensetError
from tenset.report.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--network", default="resnet_50", metavar="NAME", help="default: resnet_50")
    add_number(parser, "--batch-size", "", default=1)
    add("--target", help=f'default: the only machine, else "llvm -model={TENSETS_MACHINE}"')
    add_file(parser, "--out-file", "default: tmp.json", default="tmp.json")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.program.target import parse_target
    from tenset.records import folders
    from tenset.records.catalog import identity
    from tenset.records.network_records import leading_word, may_have_tasks, networks_in
    from tenset.records.new_log import check_new, write_log
    from tenset.records.record import canonical_key
    from tenset.records.scan import Scan

    check_new(arguments.out_file)
    for needed in (folders.NETWORK_INFO, folders.MEASURE_RECORDS):
        if not needed.is_dir():
            raise TensetError(f"{needed}: no such folder; run this beside TenSet's dataset folder")
    target = parse_target(arguments.target or "llvm")
    if not arguments.target and TENSETS_MACHINE in folders.machine_folders():
        target = target.with_options(model=TENSETS_MACHINE)
    folder = folders.folder_of_target(target)
    files = folders.find_task_files([str(folders.NETWORK_INFO)])
    named = networks_in(files, lambda name: same_network(arguments.network, name), target.kind)
    choices = [choice for choice in named if choice[1].shape[0] == arguments.batch_size]
    if not choices:
        raise TensetError(
            f"{folders.NETWORK_INFO}: has no {target.kind} task file of {arguments.network!r} at "
            f"batch {arguments.batch_size}; check --network, --batch-size and --target"
        )
    source, network = max(choices, key=lambda choice: is_usual(choice[1]))
    is_own, wanted = source.suffix != ".pkl", set(map(identity, network.tasks))
    scan = Scan([log for log in folders.find_logs([folder]) if may_have_tasks(log, wanted)])
    counts: Counter[str] = Counter()

    def lines() -> Iterator[bytes]:
        for line, record in scan.records() if scan.logs else ():
            if (task := (leading_word if is_own else canonical_key)(record.key)) in wanted:
                counts[task] += 1
                yield line.text
        if not counts:
            raise TensetError(
                f"{folder}: has no record of {network.name}; name a network that was measured there"
            )

    write_log(arguments.out_file, lines(), [source] * is_own)
    print(
        f"Wrote {counted(counts.total(), 'record')} of {len(counts)} of the "
        f"{counted(len(wanted), 'task')} in {source.name} to {arguments.out_file}."
    )
    missing = len(wanted) - len(counts)
    result = {"records": counts.total(), "tasks": len(wanted), "missing_tasks": missing}
    return result | print_skipped(scan.skipped)

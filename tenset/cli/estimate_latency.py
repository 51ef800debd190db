"""tenset estimate-latency: a network's latency, from a log or from nothing."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenset.cli import forecasting
from tenset.cli.flags import LOGS_HELP, add_file, add_list, add_number, add_tasks, add_threads
from tenset.cli.printing import cell, escaped, milliseconds, print_passed_over, print_skipped
from tenset.cli.values import named_shape
from tenset.errors import TensetError
from tenset.report.wording import counted

if TYPE_CHECKING:
    from tenset.records.catalog import NetworkTasks
    from tenset.records.tally import TaskTally

_NOTES = {"key": "", "shape": "  (by shape)", None: "  (no successful record)"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--network", required=True, metavar="NAME", help="such as resnet_50, or an ONNX file")
    add_list(parser, "--log-file", "LOG", f"{LOGS_HELP} (default: estimate without records)")
    add_number(parser, "--batch-size", "default: 1, or a tuning log's own")
    help = 'such as "llvm -mcpu=skylake-avx512" (default: this CPU); of a log, only -model counts'
    add("--target", help=help)
    add_tasks(parser)
    group = parser.add_argument_group("without a log")
    add_threads(group)
    help = "of open inputs, such as ids=1,128"
    add_list(group, "--input-shape", "NAME=SHAPE", help, type=named_shape)
    add_file(group, "--example-input", ".npz or .npy, whose sizes and path it is for")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if not arguments.log_file:
        return forecasting.run(arguments)
    if arguments.threads or arguments.input_shape or arguments.example_input:
        raise TensetError(
            "a log has its own threads and sizes; leave out --log-file, "
            "or --threads, --input-shape and --example-input"
        )
    from tenset.records.catalog import catalog_for
    from tenset.records.folders import find_logs, find_task_files
    from tenset.records.network_records import shares_of
    from tenset.records.scan import Scan
    from tenset.records.tally import tally_tasks
    from tenset.records.task_file import simulation_note, task_file_of
    from tenset.records.tuning_log import read_tuning_log

    scan, named = Scan(find_logs(arguments.log_file)), find_task_files(arguments.tasks)
    catalog = catalog_for(scan.logs, named)
    print_passed_over(catalog)
    tallies = _of_one_machine(tally_tasks(scan, catalog), arguments)
    source, network = _network(arguments, scan.logs, named, tallies)
    shares = shares_of(network.tasks, tallies, catalog)
    is_own = [source] == [task_file_of(log) for log in scan.logs]
    if logged := read_tuning_log(scan.logs[0]) if is_own else None:
        # tune times the finalists again, and its own estimate uses what it found then.
        for task, winner in logged.best.items():
            matched_by, seconds = shares[task].matched_by or "key", winner.latency_seconds
            shares[task] = shares[task]._replace(latency_seconds=seconds, matched_by=matched_by)
    shares = [share for share in shares if share.calls]  # the rest are an earlier release's tasks
    found = [share for share in shares if share.matched_by]
    if not found:
        raise TensetError(
            f"{arguments.log_file[0]}: has no successful record of a task of {network.name}; "
            "check --network and --batch-size, or name the log's task file with --tasks"
        )

    print(f"The tasks are those of {source or 'the built-in ' + network.name}.")
    print("calls    best ms  task")
    for share in shares:
        note = _NOTES[share.matched_by]
        note = "  (by shape, from an inferred task)" if share.is_inferred else note
        latency = cell(milliseconds(share.latency_seconds))
        print(f"{share.calls:5}{latency}  {escaped(share.name)}{note}")
    skipped = print_skipped(scan.skipped)
    total_ms = 1e3 * sum(share.calls * share.latency_seconds for share in found)
    missing = len(shares) - len(found)
    caveat = f", without {missing} of {counted(len(shares), 'task')}, for lack of records"
    print(f"Estimated total latency: {total_ms:.3f} ms" + caveat * bool(missing))
    if logged and logged.task_file.sizes:
        print(
            "The network has open sizes or control flow, so that adds up all its sample runs; "
            "for the latency of one, use tenset bench"
        )
    if logged and logged.task_file.is_simulated:
        print(simulation_note(logged.task_file.cores))
    rows = [
        {
            "name": share.name,
            "weight": share.calls,
            "latency_ms": milliseconds(share.latency_seconds),
            "matched_by": share.matched_by,
        }
        for share in shares
    ]
    return {
        "estimated_latency_ms": total_ms,
        "tasks": len(shares),
        "missing_tasks": missing,
        "by_task": rows,
    } | skipped


def _of_one_machine(tallies: list[TaskTally], arguments: argparse.Namespace) -> list[TaskTally]:
    """Records that name no machine may be of any."""
    from tenset.program.target import parse_target

    log = arguments.log_file[0]
    found = sorted({f"{t.target_kind} -model={t.model}".removesuffix(" -model=") for t in tallies})
    choices = "give --target one of " + ", ".join(map(repr, found))
    if arguments.target:
        target = parse_target(arguments.target)
        tallies = [tally for tally in tallies if tally.target_kind == target.kind]
        if model := target.option("model"):
            named = [tally for tally in tallies if tally.model == model]
            tallies = named or [tally for tally in tallies if not tally.model]
        if not tallies:
            raise TensetError(f"{log}: has no record of {arguments.target!r}; {choices}")
        if cpu := target.option("mcpu"):
            print(
                f"These are the log's own times, whatever -mcpu says; for an estimate on "
                f"{escaped(cpu)}, leave out --log-file."
            )
    if len({t.target_kind for t in tallies}) > 1 or len({t.model for t in tallies} - {""}) > 1:
        raise TensetError(f"{log}: has records of several machines; {choices}")
    if len(machines := {tally.machine for tally in tallies}) > 1:
        print(
            f"The records come from {len(machines)} machines that no -model tells apart. Each task "
            "takes its best of all; for one machine's latency, name only that machine's logs."
        )
    return tallies


def same_network(word: str, name: str) -> bool:
    """A network from a file also goes by that file's name, with or without its suffix."""
    from tenset.learning.dataset.selection import zoo_name

    return zoo_name(word) == zoo_name(name) or Path(word).name in (Path(name).name, Path(name).stem)


def is_usual(network: NetworkTasks) -> bool:
    """Whether it has the size that its name alone stands for, such as 224 pixels."""
    from tenset.frontend import zoo

    return network.name in zoo.NAMES and network.shape[1:] == zoo.default_shape(network.name)[1:]


def _network(
    arguments: argparse.Namespace, logs: Sequence[Path], named: list[Path], tallies: list[TaskTally]
) -> tuple[Path | None, NetworkTasks]:
    """From the task file that fits the records best, else built in."""
    from tenset.frontend import zoo
    from tenset.records.catalog import NetworkTasks, identity
    from tenset.records.folders import task_files_near
    from tenset.records.network_records import networks_in
    from tenset.records.new_log import own_task_files
    from tenset.records.tenset_tasks import network_key_of, read_tenset_tasks

    word, batch, beside = arguments.network, arguments.batch_size, own_task_files(logs)
    measured = {tally.identity for tally in tallies}

    def rank(choice: tuple[Path, NetworkTasks]) -> tuple:
        tasks = choice[1].tasks
        share = sum(identity(task) in measured for task in tasks) / (len(tasks) or 1)
        return share > 0.5, choice[0] in beside or is_usual(choice[1]), share

    files = [*beside, *named, *task_files_near(logs)]
    found = networks_in(files, lambda name: same_network(word, name), tallies[0].target_kind)
    choices = [
        (path, network)
        for path, network in found
        if network.shape[0] == (batch or 1) or (path in beside and not batch)
    ]
    if choices:
        return max(choices, key=rank)
    match named:
        case [path] if path.suffix == ".pkl" and path.name != "all_tasks.pkl":
            if not network_key_of(path):  # so only the user knows whose tasks these are
                return path, NetworkTasks(word, (), read_tenset_tasks(path))
    if zoo.is_file_name(word):
        raise TensetError(
            f"{arguments.log_file[0]}: no task file of {word} at this batch size is beside it; "
            "name the log that tune wrote for that network, and keep its .tasks file with it"
        )
    shape = zoo.default_shape(word, batch or 1)

    from tenset.tuning.imported import built_in_tasks

    return None, NetworkTasks(word, shape, built_in_tasks(word, shape))

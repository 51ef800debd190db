"""tenset make-dataset: featurize measurement records."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenset.cli.flags import LOGS_HELP, add_file, add_list, add_number, add_ray, add_seed, add_tasks
from tenset.cli.printing import print_failed_tasks, print_passed_over, print_skipped
from tenset.cli.progress import shown_progress
from tenset.errors import TensetError
from tenset.report.wording import counted
from tenset.system.cluster import ray_cluster
from tenset.system.files import check_replaceable, check_writable

if TYPE_CHECKING:
    from tenset.learning.dataset.make import DatasetSummary, Pipeline
    from tenset.learning.dataset.selection import Selection
    from tenset.records.catalog import Catalog

_USUAL_FILE = Path("dataset.pkl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    otherwise = "dataset/measure_records, else the records that ship with tenset"
    add_list(parser, "--logs", "LOG", f"{LOGS_HELP} (default: {otherwise})")
    add_tasks(parser)
    help = 'take only these machines, such as "llvm -model=platinum-8272"'
    add_list(parser, "--target", None, help)
    add = parser.add_argument
    add("--preset", choices=["batch-size-1"], help="take only tasks of networks at batch 1")
    add("--hold-out", choices=["resnet-50", "all_five"], help="leave out these networks' tasks")
    add_number(parser, "--sample-in-files", "take at most N of the logs")
    add_number(parser, "--n-task", "take at most N tasks")
    add_number(parser, "--n-measurement", "take at most N records of a task")
    add_number(parser, "--min-sample-size", "drop tasks with fewer records", least=0, default=48)
    add_seed(parser, "of the samples", metavar="SEED")
    add_file(parser, "--out-file", "(default: dataset.pkl)", default=_USUAL_FILE)
    add_ray(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.records.catalog import catalog_for
    from tenset.records.databases import databases_among
    from tenset.records.folders import SHIPPED_RECORDS, find_task_files

    out_file = arguments.out_file
    check_writable(out_file)
    logs, machines = _logs(arguments)
    if out_file.exists() and any(map(out_file.samefile, logs)):
        raise TensetError(f"{out_file}: is one of the logs; give --out-file another name")
    if out_file != _USUAL_FILE:  # which may be the original TenSet's, to be made again
        check_replaceable(out_file, "dataset")
    databases = databases_among(logs)
    catalog = catalog_for([] if databases else logs, find_task_files(arguments.tasks))

    from tenset.learning.dataset.failures import nothing_to_learn, wholly_failed
    from tenset.learning.dataset.make import Sampling, make_dataset

    limits = arguments.sample_in_files, arguments.n_task, arguments.n_measurement
    sampling = Sampling(*limits, arguments.min_sample_size, arguments.seed)
    if databases:
        if arguments.preset or arguments.hold_out or arguments.target:
            raise TensetError(
                f"{logs[0]}: a MetaSchedule database names no network or machine; "
                "leave out --preset, --hold-out and --target"
            )
        if arguments.ray:
            raise TensetError(f"{logs[0]}: a MetaSchedule database is read here; leave out --ray")
        from tenset.tuning.metaschedule.database import make_database_dataset

        with shown_progress("Featurizing", "logs") as progress:
            summary = make_database_dataset(databases, sampling, out_file, progress)
    else:
        selection = _selection(arguments, catalog, machines)
        with (
            nullcontext() if arguments.ray is None else ray_cluster(arguments.ray) as ray,
            shown_pipeline(catalog, selection, ray) as pipeline,
        ):
            summary = make_dataset(pipeline, logs, sampling, out_file)
    source = f"{logs[0]}" + f" and {len(logs) - 1:,} more" * (len(logs) > 1)
    if summary.results and len(wholly_failed(summary.results)) == len(summary.results):
        raise nothing_to_learn(source, summary.results.values())
    if len(summary.failed) == len(summary.sizes):
        raise TensetError(_why_empty(arguments, source, catalog, summary))
    several_machines = len({owner.machine for owner in summary.sizes}) > 1
    for owner, size in summary.sizes.items() if logs[0].parent != SHIPPED_RECORDS else ():
        print(f"{size:>9,}  {summary.names[owner]}" + f"  on {owner.machine}" * several_machines)
    if count := len(summary.inferred):
        print(f"Inferred {counted(count, 'task')} that no task file has:")
        print("\n".join(f"  {key}" for key in summary.inferred))
    print_passed_over(catalog)
    skipped = print_skipped(summary.skipped)
    print_failed_tasks(summary.failed)
    if summary.too_small:
        print(
            f"Dropped {counted(len(summary.too_small), 'task')} "
            f"with under {arguments.min_sample_size} "
            f"records each ({sum(summary.too_small):,} in all); --min-sample-size 1 keeps them."
        )
    if summary.reused_logs:
        print(f"Reused {summary.reused_logs:,} of {summary.logs:,} logs, which had not changed.")
    records = sum(summary.sizes.values())
    tasks = counted(len(summary.sizes), "task")
    print(f"Wrote {counted(records, 'record')} of {tasks} to {out_file}.")
    return {
        "records": records,
        "tasks": len(summary.sizes),
        **skipped,
        "inferred_tasks": summary.inferred,
        "reused_logs": summary.reused_logs,
    }


def _logs(arguments: argparse.Namespace) -> tuple[list[Path], frozenset[str]]:
    """The logs, and the machines to take from them; all machines, if none is named."""
    from tenset.learning.dataset.batches import TARGET_KINDS
    from tenset.program.target import parse_target
    from tenset.records.folders import MEASURE_RECORDS, SHIPPED_RECORDS, find_logs, folder_of_target

    targets = [parse_target(text) for text in arguments.target]
    for target in targets:
        if target.kind not in TARGET_KINDS:
            raise TensetError(
                f"--target {str(target)!r} is neither llvm nor cuda; "
                'write it like "llvm -model=platinum-8272"'
            )
    machines = frozenset(target.option("model") for target in targets) - {""}
    if arguments.logs:
        return find_logs(arguments.logs), machines
    if MEASURE_RECORDS.is_dir():
        folders = [folder_of_target(target) for target in targets] or [MEASURE_RECORDS]
        print(f"Reading {', '.join(map(str, folders))}.")
        return find_logs(folders), frozenset()
    print(f"Reading the records that ship with tenset, as there is no {MEASURE_RECORDS} here.")
    return find_logs([SHIPPED_RECORDS]), machines


def _selection(
    arguments: argparse.Namespace, catalog: Catalog, machines: frozenset[str]
) -> Selection:
    from tenset.learning.dataset import selection

    within = selection.batch_size_1(catalog) if arguments.preset else None
    if within and not within.networks:
        raise TensetError(
            "--preset batch-size-1: no task file of a network at batch 1 was found; "
            "name TenSet's network_info folder with --tasks, or drop --preset"
        )
    if not arguments.hold_out:
        return selection.Selection(within, machines=machines)
    without, absent = selection.held_out(catalog, arguments.hold_out)
    if absent:
        print(f"Not held out, for lack of a task file: {', '.join(absent)}.")
    return selection.Selection(within, without, machines)


@contextmanager
def shown_pipeline(catalog: Catalog, selection: Selection, ray: Any = None) -> Iterator[Pipeline]:
    """A pipeline on all cores, with a progress bar."""
    from tenset.learning.dataset.batches import BatchReader
    from tenset.learning.dataset.make import Pipeline
    from tenset.runtime.cores import default_threads

    with shown_progress("Featurizing", "logs") as progress:
        yield Pipeline(BatchReader(catalog, selection), default_threads(), progress, ray)


def _why_empty(
    arguments: argparse.Namespace, source: str, catalog: Catalog, summary: DatasetSummary
) -> str:
    from tenset.learning.dataset.batches import NO_TASK
    from tenset.learning.dataset.failures import all_failed

    if summary.failed:
        fix = (
            "add --min-sample-size 1 to keep the smaller tasks too"
            if summary.too_small
            else "take more with --n-task and --n-measurement, or measure again"
        )
        return f"{source}: {all_failed(summary.failed.values(), 'that are left')}; {fix}"
    if summary.too_small:
        return (
            f"{source}: every task has under {arguments.min_sample_size} records (the largest "
            f"has {max(summary.too_small)}); add --min-sample-size 1 to keep them"
        )
    if summary.skipped:
        cause, where = summary.skipped.commonest()
        if cause == NO_TASK and catalog.problems:
            return catalog.problems[0]
        fix = (
            "put the task file beside the log or name it with --tasks, and if the log's keys "
            "are older than the file's, run 'tenset records migrate' first"
            if cause == NO_TASK
            else "name a database that the installed TVM wrote, with its workload file beside it"
            if "MetaSchedule" in cause
            else "name logs of programs that auto_scheduler or tune has measured"
        )
        return f"{where}, and no record is left; {fix}"
    if arguments.hold_out or arguments.preset or arguments.target:
        return f"{source}: no record is selected; loosen --hold-out, --preset or --target"
    return f"{source}: no records; name logs that auto_scheduler or tune wrote"

"""tenset records: count, pick from, merge or migrate logs."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tenset.cli.flags import LOGS_HELP, add_file, add_json, add_tasks
from tenset.cli.printing import cell, escaped, milliseconds, print_passed_over, print_skipped
from tenset.errors import TensetError
from tenset.report.wording import counted

if TYPE_CHECKING:
    from tenset.records.scan import Scan
    from tenset.records.tally import TaskTally

_VERBS = {
    "stats": "count the records and failures of each task",
    "best": "show the best record of each task, or write them to a new log",
    "merge": "join logs into a new one, without duplicates",
    "migrate": "rewrite old workload keys to those of given tasks, in a new log",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for name, summary in _VERBS.items():
        verb = verbs.add_parser(name, help=summary, description=summary)
        verb.add_argument("logs", nargs="+", metavar="LOG", help=LOGS_HELP)
        if name != "merge":
            add_tasks(verb, required=name == "migrate")
        if name != "stats":
            help = "the new log, which is compressed if it ends in .gz, .xz or .zst"
            add_file(verb, "--out-file", help, required=name != "best")
        add_json(verb, default=argparse.SUPPRESS)  # or it would undo a --json before the verb


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.api.seam import other_format
    from tenset.records.folders import find_logs
    from tenset.records.new_log import check_new
    from tenset.records.scan import Scan

    scan = Scan(find_logs(arguments.logs), None if arguments.verb == "migrate" else other_format())
    if getattr(arguments, "out_file", None):
        check_new(arguments.out_file)
    verb = {"stats": _stats, "best": _best, "merge": _merge, "migrate": _migrate}[arguments.verb]
    return verb(arguments, scan) | print_skipped(scan.skipped)


def _tallies(arguments: argparse.Namespace, scan: Scan) -> list[TaskTally]:
    from tenset.records.catalog import catalog_for
    from tenset.records.folders import find_task_files
    from tenset.records.tally import tally_tasks

    catalog = catalog_for(scan.logs, find_task_files(arguments.tasks))
    print_passed_over(catalog)
    return tally_tasks(scan, catalog)


def _row(tally: TaskTally, **more: Any) -> dict[str, Any]:
    named = {"key": tally.key, "name": tally.name, "machine": tally.machine}
    return named | {"latency_ms": milliseconds(tally.latency_seconds)} | more


def _labels(rows: Sequence[dict[str, Any]]) -> list[str]:
    several = len({row["machine"] for row in rows}) > 1
    return [escaped(row["name"] + f"  on {row['machine']}" * several) for row in rows]


def _stats(arguments: argparse.Namespace, scan: Scan) -> dict[str, Any]:
    tallies = _tallies(arguments, scan)
    rows: list[dict[str, Any]] = [
        _row(each, records=each.records, failed=each.errors.total(), unmeasured=each.unmeasured)
        | {"errors": dict(each.errors)}
        for each in tallies
    ]
    print("  records   failed    best ms  task")
    for row, label in zip(rows, _labels(rows), strict=True):
        print(f"{row['records']:9,}{row['failed']:9,}{cell(row['latency_ms'])}  {label}")
    totals = {name: sum(row[name] for row in rows) for name in ("records", "failed", "unmeasured")}
    errors = sum((tally.errors for tally in tallies), Counter[str]())
    causes = ", ".join(f"{count:,} {name}" for name, count in errors.most_common())
    print(
        f"{counted(totals['records'], 'record')} of {counted(len(rows), 'task')}; "
        + f"{totals['failed']:,} failed"
        + f" ({causes})" * bool(causes)
        + f"; {totals['unmeasured']:,} never measured" * bool(totals["unmeasured"])
        + "."
    )
    return totals | {"tasks": len(rows), "errors": dict(errors), "by_task": rows}


def _best(arguments: argparse.Namespace, scan: Scan) -> dict[str, Any]:
    from tenset.records.new_log import own_task_files, write_log

    tallies = _tallies(arguments, scan)
    best = [(tally, tally.best) for tally in tallies if tally.best]
    if not best:
        raise TensetError(
            f"{scan.logs[0]}: every record failed or was never measured, so none is best; "
            "'tenset records stats' gives the causes"
        )
    rows = [_row(tally, log=str(line.log), line=line.number) for tally, line in best]
    print("    best ms  task")
    for row, label in zip(rows, _labels(rows), strict=True):
        place = f"{row['log']}:{row['line']}" if len(scan.logs) > 1 else f"line {row['line']}"
        print(f"{cell(row['latency_ms'])}  {label}  ({place})")
    if without := len(tallies) - len(best):
        print(f"No successful record: {counted(without, 'task')}.")
    if arguments.out_file:
        write_log(arguments.out_file, (line.text for _, line in best), own_task_files(scan.logs))
        print(f"Wrote {counted(len(best), 'record')} to {arguments.out_file}.")
    return {"records": len(best), "tasks": len(tallies), "by_task": rows}


def _merge(arguments: argparse.Namespace, scan: Scan) -> dict[str, Any]:
    from tenset.records.new_log import own_task_files, without_duplicates, write_log

    counts = Counter(records=0, duplicates=0)
    lines = without_duplicates(scan.lines(), counts)
    write_log(arguments.out_file, lines, own_task_files(scan.logs))
    print(
        f"Wrote {counted(counts['records'], 'record')} to {arguments.out_file}, "
        f"and left out {counted(counts['duplicates'], 'duplicate')}."
    )
    return dict(counts)


def _migrate(arguments: argparse.Namespace, scan: Scan) -> dict[str, Any]:
    from tenset.records.catalog import workloads_in
    from tenset.records.folders import find_task_files
    from tenset.records.migration import match_keys, migrated
    from tenset.records.new_log import write_log

    task_files = find_task_files(arguments.tasks)
    matches = match_keys(scan, workloads_in(task_files))
    print("     hits  key")
    for match in matches.values():
        verdict = f"{counted(len(match.candidates), 'task')} would fit, so it stays"
        print(f"{match.hits:9,}  " + escaped(f"{match.key} -> {match.new_key or verdict}"))
    records = sum(match.hits for match in matches.values())
    matched = sum(match.hits for match in matches.values() if match.new_key)
    if not matched:
        raise TensetError(
            f"{scan.logs[0]}: no key matches exactly one task of {arguments.tasks[0]}; "
            "give --tasks the task file of the network that was tuned"
        )
    own_files = [path for path in task_files if path.suffix != ".pkl"]
    write_log(arguments.out_file, migrated(scan, matches), own_files)
    print(
        f"Wrote {counted(records, 'record')} to {arguments.out_file}, "
        f"{matched:,} of them with the key of a given task."
    )
    keys = [
        {"key": each.key, "new_key": each.new_key, "hits": each.hits, "candidates": each.candidates}
        for each in matches.values()
    ]
    return {"records": records, "matched": matched, "by_key": keys}

"""`tenset print-programs`: show the loop nests of a log's records, and their assembly."""

import argparse
import math
import sys
from typing import TYPE_CHECKING, Any

from tenset.cli.showing import add_showing_arguments, chosen, print_entry
from tenset.errors import TensetError
from tenset.program.steps import binds_threads

if TYPE_CHECKING:
    from tenset.api.logs import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = parser.add_mutually_exclusive_group(required=True)
    names.add_argument("log", nargs="?", metavar="LOG", help="a log, or a folder of logs")
    names.add_argument("--filename", metavar="LOG", help="the same, as TenSet spells it")
    add_showing_arguments(parser, "record")
    parser.add_argument(
        "--assembly", action="store_true", help="compile each program, and show its assembly too"
    )
    parser.add_argument(
        "--target",
        help='of the assembly: "native", or such as "llvm -mcpu=skylake-avx512" '
        "(default: the record's own)",
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.api.logs import Logs

    if arguments.target is not None:
        if not arguments.assembly:
            raise TensetError("--target is for the assembly; add --assembly, or leave it out")
        from tenset.backend.targets import resolve_target

        resolve_target(arguments.target)
    name = arguments.filename if arguments.log is None else arguments.log
    logs, programs, problem, has_shown = Logs(name, arguments.tasks), [], "", False
    for index, record in chosen(logs.records(), arguments.idx, name):
        shown = _show(index, record, arguments)
        problem = problem or shown.get("problem", "")
        has_shown |= "problem" not in shown
        if arguments.json:  # a log may be larger than memory
            programs.append(shown)
    for skip in logs.skips():
        print(skip, file=sys.stderr)
    if not has_shown:
        raise TensetError(problem)
    return {"programs": programs}


def _show(index: int, record: "Record", arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.records.record import ERROR_NAMES

    latency = record.latency_seconds
    shown: dict[str, Any] = {
        "index": index,
        "key": record.key,
        "latency_seconds": latency if latency < math.inf else None,
        "error": record.error,
    }
    lines = [f"Time cost (second): {list(record.costs)}" if latency else "Never measured"]
    if record.error:
        lines = [f"Failed: {ERROR_NAMES.get(record.error, record.error)}"]
    try:
        program = record.program()
        task = program.task
        shown |= {"name": task.name, "inferred": task.is_inferred, "loop_nest": str(program)}
        lines.append(f"Task: {shown['name']}" + " (inferred from the log)" * task.is_inferred)
        lines.append(f"Program:\n{shown['loop_nest']}")
        if arguments.assembly and binds_threads(program.steps):
            shown["assembly"] = program.cuda_source()
            lines.append(f"CUDA:\n{shown['assembly']}")
        elif arguments.assembly:
            shown["assembly"] = program.assembly(arguments.target or record.target)
            lines.append(f"Assembly:\n{shown['assembly']}")
    except TensetError as error:
        shown["problem"] = str(error)
        lines.append(f"Cannot be shown: {error}")
    print_entry(index, *lines)
    return shown

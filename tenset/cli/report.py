"""`tenset report`: write an HTML page about a tuning log."""

import argparse
from pathlib import Path
from typing import Any

from tenset.cli.flags import add_file
from tenset.errors import TensetError
from tenset.system.files import check_replaceable, replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file(parser, "log", "a log that tune wrote", metavar="LOG")
    add_file(parser, "--output", "default: beside the log, ending in .html")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.records.compression import uncompressed_name
    from tenset.records.task_file import task_file_of
    from tenset.records.tuning_log import read_tuning_log
    from tenset.report.summary import summarize_tasks
    from tenset.report.tuning_page import tuning_page

    path = arguments.log
    log = read_tuning_log(path)
    output = arguments.output or Path(f"{uncompressed_name(path)}".removesuffix(".json") + ".html")
    if output.exists() and any(map(output.samefile, (path, task_file_of(path)))):
        raise TensetError(f"{output}: is the log or its task file; name another --output")
    if arguments.output:
        check_replaceable(output, "page")
    with replacing(output) as draft:
        draft.write_bytes(tuning_page(log))
    print(f"Wrote {output}")
    return {"output": str(output), "tasks": len(summarize_tasks(log)), "trials": len(log.trials)}

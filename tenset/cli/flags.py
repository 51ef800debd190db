"""The kinds of flags, and the flags that several subcommands share."""

import argparse
from pathlib import Path
from typing import Any

from tenset.cli.values import at_least, truth

Parser = argparse._ActionsContainer  # a parser, or a group of its flags
TENSETS_MACHINE = "platinum-8272"  # the only one that TenSet's scripts read
LOGS_HELP = "files, folders or patterns"


def add_number(parser: Parser, flag: str, help: str, least: int = 1, **options: Any) -> None:
    """The help gains the default, if there is one."""
    if "default" in options:
        help = f"{help} (default: %(default)s)" if help else "default: %(default)s"
    options.setdefault("metavar", "N")
    parser.add_argument(flag, type=at_least(least), help=help, **options)


def add_file(parser: Parser, flag: str, help: str, metavar: str = "FILE", **options: Any) -> None:
    parser.add_argument(flag, type=Path, metavar=metavar, help=help, **options)


def add_list(parser: Parser, flags: str, metavar: str | None, help: str, **options: Any) -> None:
    """It takes several values, and may be repeated. `flags` may be two spellings."""
    options |= {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(*flags.split(), metavar=metavar, help=help, **options)


def add_truth(parser: Parser, flag: str, help: str) -> None:
    """As in TenSet's scripts, true or false may follow."""
    parser.add_argument(
        flag, type=truth, nargs="?", const=True, default=False, metavar="BOOL", help=help
    )


def add_seed(parser: Parser, help: str = "", **options: Any) -> None:
    add_number(parser, "--seed", help, least=0, default=0, **options)


def add_threads(parser: Parser) -> None:
    add_number(
        parser, "--threads", "default: the least of physical cores, affinity and cgroup quota"
    )


def add_tasks(parser: Parser, required: bool = False) -> None:
    help = "task files, or folders of them" + ", that are not beside the logs" * (not required)
    add_list(parser, "--tasks", "FILE", help, required=required)


def add_target_host(parser: Parser) -> None:
    parser.add_argument("--target-host", help="TenSet's flag; on a CPU the target is its own host")


def add_rpc(parser: Parser) -> None:
    add = parser.add_argument_group("another machine").add_argument
    add("--rpc-tracker", metavar="HOST:PORT", help="build here, and time on this tracker's servers")
    add("--rpc-key", metavar="KEY", help="the key that those servers were started with")


def add_ray(parser: Parser) -> None:
    help = "spread the work over a Ray cluster: HOST:PORT, or auto"
    parser.add_argument("--ray", metavar="ADDRESS", help=help)


def add_json(parser: Parser, **options: Any) -> None:
    help = "print one JSON object on standard output, and all else on standard error"
    parser.add_argument("--json", action="store_true", help=help, **options)

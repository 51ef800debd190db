"""The `tenset` command. A subcommand is a module with `add_arguments` and `run`, and a line below.

`run` prints for people, and returns the object that `--json` prints. Only the chosen subcommand's
module is imported, and it imports heavy libraries inside `run`, so `--help` is instant.
"""

import argparse
import contextlib
import importlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from tenset.cli.flags import add_json
from tenset.cli.output import Output, flush_or_discard
from tenset.cli.stopping import Stopped, end_process, stoppable
from tenset.errors import TensetError
from tenset.system.files import printable
from tenset.system.imports import claim_process

COMMANDS = {
    "make-dataset": "featurize measurement records",
    "train": "fit a cost model to a dataset",
    "eval-model": "score a cost model on whole networks",
    "tune": "tune a network, check it, time it and export it",
    "bench": "time an exported library, alone or against ONNX Runtime",
    "report": "write an HTML page about a tuning log",
    "collect": "measure a dataset on this machine for a given time",
    "dump-network-info": "write the built-in networks' task files",
    "dump-programs": "write random programs for each task",
    "measure-programs": "measure dumped programs on this machine",
    "networks": "list the built-in networks, or write one as an ONNX file",
    "download": "fetch and unpack TenSet's dataset",
    "records": "count, pick from, merge or migrate logs",
    "print-tasks": "show tasks and their computations",
    "print-programs": "show the loop nests of a log's records",
    "estimate-latency": "estimate a network's latency on any CPU, or add it up from a log",
    "network2measure-records": "gather a network's records into one log",
}
TENSET_SCRIPT_NAMES = {
    "make_dataset": "make-dataset",
    "train_model": "train",
    "tune_network": "tune",
    "dump_network_info": "dump-network-info",
    "dump_programs": "dump-programs",
    "measure_programs": "measure-programs",
    "print_all_tasks": "print-tasks",
    "print_programs": "print-programs",
    "estimate_network_latency": "estimate-latency",
    "eval_model_on_dataset": "eval-model",
    "network2measure_records": "network2measure-records",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see '{self.prog} --help'\n")


def _module_of(command: str) -> str:
    return f"tenset.cli.{command.replace('-', '_')}"


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="tenset", description="Make a neural network fast on a CPU in minutes.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            importlib.import_module(_module_of(name)).add_arguments(command)
            add_json(command)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Moves the descriptor too, because native libraries and workers write to it."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(Output(sys.stderr, "standard error")):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _fail(message: str, status: int = 1) -> int:
    with contextlib.suppress(OSError):  # standard error may be on the full disk too
        print("tenset:", printable(" ".join(message.splitlines())), file=sys.stderr)
    return status


def _run(argv: list[str]) -> None:
    with contextlib.redirect_stdout(Output(sys.stdout, "standard output")):
        arguments = _parse(argv)
        with _stdout_to_stderr() if arguments.json else contextlib.nullcontext():
            result = importlib.import_module(_module_of(arguments.command)).run(arguments)
        if arguments.json:
            print(json.dumps(result, allow_nan=False))
        sys.stdout.flush()


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv` the process is ours, and a command that is stopped ends it."""
    words = list(sys.argv[1:] if argv is None else argv)
    claim_process()
    if words:
        words[0] = TENSET_SCRIPT_NAMES.get(words[0], words[0])
    try:
        with stoppable(at_once=words[:1] == ["train"]):  # it has nothing to save, or to add
            _run(words)
    except TensetError as error:
        return _fail(str(error))
    except BrokenPipeError:
        return 141
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Stopped as stop:
        if argv is None:
            flush_or_discard(sys.stdout)
            end_process(stop)
        return _fail(str(stop), stop.status)
    finally:
        flush_or_discard(sys.stdout)
    return 0

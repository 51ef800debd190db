"""The flags that move work to other machines."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from tenset.errors import TensetError
from tenset.system.cluster import reachable
from tenset.system.imports import import_without_torch

if TYPE_CHECKING:
    from tenset.measure.remote.servers import Servers


def add_rpc_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("another machine").add_argument
    add("--rpc-tracker", metavar="HOST:PORT", help="build here, and time on this tracker's servers")
    add("--rpc-key", metavar="KEY", help="the key that those servers were started with")


def add_ray_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="spread the work over a Ray cluster: HOST:PORT, or auto"
    )


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def rpc_servers(
    arguments: argparse.Namespace, target: str | None, note: Callable[[str], None] = note
) -> "Iterator[Servers | None]":
    address, key = arguments.rpc_tracker, arguments.rpc_key
    if address is None and key is None:
        yield None
        return
    if not (address and key):
        raise TensetError("--rpc-tracker and --rpc-key go together; give both")
    from tenset.system.worker import Worker

    starter = "python -m tvm.exec.rpc_tracker --host 127.0.0.1 --port {port}"
    where = reachable(address, "--rpc-tracker", starter)
    with closing(Worker("tenset.measure.remote.session")) as worker:  # it imports TVM while we do
        import_without_torch("tvm")
        from tenset.measure.remote.servers import Servers

        with Servers(*where, key, target, note, worker) as servers:
            yield servers

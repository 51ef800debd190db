"""Reach other machines: check an address, and join a Ray cluster."""

import logging
import os
import signal
import socket
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tenset.errors import TensetError

_CONNECT_SECONDS = 4


def reachable(address: str, flag: str, starter: str) -> tuple[str, int]:
    """The host and the port. TVM's and Ray's own clients would try for minutes.

    `starter` is the command that listens there, with {port} in it.
    """
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise TensetError(f"{flag} {address}: is not an address; write it as HOST:PORT")
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TensetError(
            f"{flag} {address}: cannot be reached ({cause}); "
            f"check the address, or run '{starter.format(port=port)}' there and let it start"
        ) from None
    return host, int(port)


@contextmanager
def ray_cluster(address: str) -> Iterator[Any]:
    """Yields the module. Ray's errors inside become one line."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise TensetError("--ray needs Ray; install it with pip install 'tenset[ray]'") from None
    if address != "auto":
        reachable(address, "--ray", "ray start --head --port {port} --disable-usage-stats")
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.CRITICAL, log_to_driver=False)
    except Exception as error:  # they share no narrower base
        raise TensetError(
            f"--ray {address}: cannot be joined ({_first_line(error)}); run 'ray start' on this "
            "machine too, with the same Ray, Python and token as the other nodes"
        ) from None
    signal.signal(signal.SIGTERM, on_termination)  # Ray has put its own there
    try:
        yield ray
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, TensetError):
            raise cause from None
        raise TensetError(
            f"--ray {address}: {_first_line(cause)}; check that the head node is up, and that "
            "every node has this release of tenset"
        ) from None
    finally:
        ray.shutdown()


def working_nodes(ray: Any) -> dict[str, int]:
    """The CPUs of each node that is up and has any, by its id."""
    cpus = {
        node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]
    }
    return {node: int(count) for node, count in cpus.items() if count >= 1}


def _first_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return textwrap.shorten(line, 160) or type(error).__name__

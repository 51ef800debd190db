"""`tenset bench --callers`: throughput and latency with many callers at once."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tenset.cli.printing import LATENCY_COLUMNS, print_latency
from tenset.errors import TensetError
from tenset.report.wording import counted
from tenset.runtime.cores import MOST_THREADS, runnable_threads

if TYPE_CHECKING:
    import numpy as np

    from tenset.measure.callers import Serve, Traffic
    from tenset.measure.check import Check
    from tenset.runtime.library import Library

_SECONDS = 2.0, 10.0  # the least and the most for each side
_WANTED_CALLS = 2000  # enough for a p99


def check_flags(arguments: argparse.Namespace) -> None:
    if arguments.callers and (arguments.rpc_tracker or arguments.rpc_key):
        raise TensetError("--callers runs the library here; leave out the --rpc flags")
    if (arguments.callers or 0) > MOST_THREADS:
        raise TensetError(f"--callers starts a thread for each; ask for at most {MOST_THREADS}")


def report(
    library: "Library",
    callers: int,
    examples: "Sequence[Sequence[np.ndarray]]",
    check: "Check | None",
    call_seconds: float,
) -> dict[str, Any]:
    """`call_seconds` is about what a call takes alone. With a check, ONNX Runtime serves too."""
    from tenset.measure.callers import best_peer, serve_in_turns

    names, fixed = [port.name for port in library.inputs], check.feed if check else {}
    feeds = [fixed | dict(zip(names, inputs, strict=True)) for inputs in examples]
    seconds = min(max(call_seconds * _WANTED_CALLS, _SECONDS[0]), _SECONDS[1])
    peer = None
    if check and check.peer():
        check.close_peer()
        peer = best_peer(check.source, feeds, callers, runnable_threads(library.threads), seconds)
    engines: list[Serve] = [library, *([peer.serve] if peer else [])]
    ours, *theirs = serve_in_turns(engines, feeds, callers, seconds)
    print(f"\nWith {counted(callers, 'caller')} at once, on {counted(len(feeds), 'input')}")
    print(f"{'':<14}{'calls/s':>11}{LATENCY_COLUMNS}")
    result = {"count": callers, **_row("tenset", ours)}
    if not peer:
        return result
    setting = {"threads": peer.threads, "spins": peer.spins}
    result["onnxruntime"] = _row("ONNX Runtime", theirs[0]) | setting
    result["throughput_ratio"] = ratio = ours.calls_per_second / theirs[0].calls_per_second
    print(
        f"Throughput: {ratio:.2f} times ONNX Runtime's at its best setting, "
        f"{counted(peer.threads, 'thread')}{' without spinning' * (not peer.spins)}"
    )
    return result


def _row(name: str, traffic: "Traffic") -> dict[str, Any]:
    rate = traffic.calls_per_second
    return {"calls_per_second": rate} | print_latency(f"{name:<14}{rate:>11.1f}", traffic.latencies)

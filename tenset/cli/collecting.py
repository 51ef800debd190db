"""Flags and reports that the four commands for collecting a dataset share."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from tenset.cli.flags import add_number, add_ray, add_rpc, add_threads
from tenset.cli.printing import note
from tenset.cli.progress import shown_progress
from tenset.report.wording import counted
from tenset.system.imports import import_quickly

if TYPE_CHECKING:
    from tenset.measure.device import Device
    from tenset.program.target import Target
    from tenset.tuning.remeasure import Job, Remeasurer

T = TypeVar("T")
BUILD_TIMEOUT_SECONDS, RUN_TIMEOUT_SECONDS = 15, 5  # as in TenSet


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="default: this CPU; its -model names the machine's folder")
    add_threads(parser)


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    add_machine_arguments(parser)
    add_rpc(parser)
    add_ray(parser)


def add_range_arguments(parser: argparse.ArgumentParser) -> None:
    add_number(parser, "--start-idx", "the first task", least=0, default=0)
    add_number(parser, "--end-idx", "stop before this task", least=0)


def in_range(tasks: Sequence[T], arguments: argparse.Namespace) -> Sequence[T]:
    """Machines share the work by fixed ranges, so one past the end is no error."""
    if not (taken := tasks[arguments.start_idx : arguments.end_idx]):
        print(f"No task is in that range; they are numbered from 0 to {len(tasks) - 1}.")
    return taken


def machine_named(arguments: argparse.Namespace) -> "tuple[Target, int]":
    import_quickly("tvm")
    from tenset.backend.targets import resolve_target
    from tenset.runtime.cores import default_threads

    return resolve_target(arguments.target), arguments.threads or default_threads()


@contextmanager
def device_named(arguments: argparse.Namespace, build_timeout: float) -> "Iterator[Device]":
    from tenset.measure.device import DeviceOptions
    from tenset.measure.devices import open_device
    from tenset.records.task_file import simulation_note

    where = arguments.rpc_tracker, arguments.rpc_key, arguments.ray
    timeouts = build_timeout, RUN_TIMEOUT_SECONDS
    options = DeviceOptions(arguments.target, arguments.threads, *timeouts, *where)
    with open_device(options, note) as device:
        device.require_timing("measure on one")
        if device.is_simulated:
            note(simulation_note(device.threads))
        yield device


def follow(remeasurer: "Remeasurer", jobs: "Iterable[Job]") -> dict[str, Any]:
    """Measure, show the progress, and then what came of it."""
    import numpy as np

    counts = remeasurer.counts
    try:
        with shown_progress("Measuring", "records") as show:
            for _ in remeasurer.measure(jobs):
                show(counts.records, None)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"interrupted with {counted(counts.records, 'new record')} saved; "
            "the same command goes on from there"
        ) from None
    print(f"{counted(counts.records, 'new record')} in {remeasurer.folder}; {counts.failed} failed")
    for cause, count in counts.skipped.items():
        print(f"Skipped {count}: {cause}")
    print(
        f"Timings repeated because the host's speed was off: {counts.repeated}; "
        f"corrected because it stayed off: {counts.corrected}"
    )
    median = p90 = None
    if counts.disagreements:
        median, p90 = np.percentile(counts.disagreements, [50, 90]).tolist()
        print(
            f"Two measurements of one program differ by {median:.1%} (median) and {p90:.1%} "
            f"(p90), over {counted(len(counts.disagreements), 'program')}"
        )
    return {
        "records": counts.records,
        "failed": counts.failed,
        "skipped": dict(counts.skipped),
        "disagreement_median": median,
        "disagreement_p90": p90,
        "folder": str(remeasurer.folder),
    }

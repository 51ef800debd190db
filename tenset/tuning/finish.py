"""The end of a run: check, export and time the network, wherever its target can run."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.export import export
from tenset.machine.target import Target
from tenset.measure.remote.emulator import emulated_outputs, emulator_for
from tenset.measure.remote.servers import Servers
from tenset.runtime.host import architecture_of
from tenset.runtime.jit import run_in_process
from tenset.runtime.library import load
from tenset.runtime.timing import time_in_turns
from tenset.tuning.progress import Progress
from tenset.tuning.subject import Subject
from tenset.tuning.winners import executable_of

_TIMING_SECONDS = 1.5


class Finished(NamedTuple):
    error: float
    samples: Sequence[float] = ()  # seconds; none where no machine at hand can run the target
    reference_samples: Sequence[float] = ()  # none unless the network ran here
    is_emulated: bool = False


def finish_here(
    subject: Subject,
    kernels: Sequence[CompiledKernel],
    target: Target,
    threads: int,
    output: Path | None,
) -> Finished:
    executable = executable_of(subject, kernels, target)
    run: Callable[[], Sequence[np.ndarray]] = partial(run_in_process(executable), subject.inputs)
    error = subject.check(run(), "the compiled network")
    if output:
        del run
        export(executable, output)
        del executable
        run = partial(load(output, threads), *subject.inputs)
        outputs = run()
        error = subject.check(
            [outputs] if isinstance(outputs, np.ndarray) else outputs, "the library"
        )
    reference = partial(subject.reference, subject.inputs)
    ours, theirs = time_in_turns([run, reference], _TIMING_SECONDS)
    return Finished(error, ours, theirs)


def finish_on_server(
    subject: Subject,
    kernels: Sequence[CompiledKernel],
    servers: Servers,
    threads: int,
    output: Path | None,
) -> Finished:
    with _checked_before_it_appears(output) as library:
        export(executable_of(subject, kernels, servers.target), library)
        seconds = _TIMING_SECONDS, _TIMING_SECONDS
        run = servers.use(lambda each: each.run_network(library, subject.inputs, threads, seconds))
        return Finished(subject.check(run.outputs, "the library on the RPC server"), run.samples)


def finish_foreign(
    subject: Subject,
    kernels: Mapping[Target, Sequence[CompiledKernel]],
    threads: int,
    output: Path | None,
    progress: Progress,
) -> Finished:
    """`kernels` are the same programs for this host, and then for a target that cannot run here."""
    host, target = kernels
    outputs = run_in_process(executable_of(subject, kernels[host], host))(subject.inputs)
    finished, architecture = (
        Finished(subject.check(outputs, "the compiled network")),
        architecture_of(target),
    )
    if output:
        with _checked_before_it_appears(output) as library:
            export(executable_of(subject, kernels[target], target), library)
            if architecture != architecture_of(host) and emulator_for(architecture):
                progress.note(f"Running the library once under qemu-{architecture}, which is slow")
                outputs = emulated_outputs(library, architecture, subject.inputs, threads)
                finished = Finished(
                    subject.check(outputs, "the emulated library"), is_emulated=True
                )
    return finished


@contextmanager
def _checked_before_it_appears(output: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(
        prefix=".tenset-", dir=output and output.resolve().parent
    ) as folder:
        yield (library := Path(folder, output.name if output else "network.so").absolute())
        if output:
            library.replace(output.resolve())

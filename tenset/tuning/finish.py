"""The end of a run: check, export and time the network, wherever its target can run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.export import export
from tenset.backend.targets import architecture_of
from tenset.measure.check import Comparison
from tenset.measure.jit import run_in_process
from tenset.measure.mismatch import check_outputs
from tenset.measure.remote.emulator import emulated_outputs, emulator_for
from tenset.measure.remote.servers import Servers
from tenset.measure.timing import NoiseWatch, time_in_turns
from tenset.program.target import Target
from tenset.runtime.library import load
from tenset.system.files import replacing, temporary_folder
from tenset.tuning.imported import Imported
from tenset.tuning.progress import Progress
from tenset.tuning.winners import executable_of

_TIMING_SECONDS = 1.5
_SIDE_BY_SIDE_BYTES = 512 << 20  # with more weights, ours and the peer's are not in memory at once

Run = Callable[[], Any]


class Finished(NamedTuple):
    comparison: Comparison
    samples: Sequence[float] = ()  # seconds; none where no machine at hand can run the target
    reference_samples: Sequence[float] = ()  # none unless ONNX Runtime ran beside it
    is_emulated: bool = False
    noise: str = ""  # why the times cannot be trusted


def finish_here(
    imported: Imported,
    kernels: Sequence[CompiledKernel],
    target: Target,
    threads: int,
    output: Path | None,
) -> Finished:
    executable, check = executable_of(imported, kernels, target), imported.check

    def loaded(library: Path | None) -> Run:
        if library:
            return partial(load(library, threads), *imported.inputs)
        return partial(run_in_process(executable), imported.inputs)

    if output:
        with _checked_before_it_appears(output) as library:
            export(executable, library)
            outputs = (run := loaded(library))()
            outputs = [outputs] if isinstance(outputs, np.ndarray) else outputs
            comparison = check_outputs(
                imported.check, imported.network, outputs, "the library", executable
            )
    else:
        comparison = check_outputs(
            imported.check,
            imported.network,
            (run := loaded(None))(),
            "the compiled network",
            executable,
        )
    if imported.weight_bytes <= _SIDE_BY_SIDE_BYTES:
        peers = [partial(peer, check.inputs)] if (peer := check.peer()) else []
        watch = NoiseWatch()
        samples = time_in_turns([run, *peers], _TIMING_SECONDS)
    else:  # ours before and after, which shows the host's drift
        watch = NoiseWatch()
        samples = time_in_turns([run], _TIMING_SECONDS / 2)
        del run
        if peer := check.peer():
            samples += time_in_turns([partial(peer, check.inputs)], _TIMING_SECONDS)
        del peer
        check.close_peer()
        samples[0] += time_in_turns([loaded(output)], _TIMING_SECONDS / 2)[0]
    return Finished(
        comparison, samples[0], samples[1] if samples[1:] else (), noise=watch.complaint(samples)
    )


def finish_on_server(
    imported: Imported,
    kernels: Sequence[CompiledKernel],
    servers: Servers,
    threads: int,
    output: Path | None,
) -> Finished:
    with _checked_before_it_appears(output) as library:
        export(executable_of(imported, kernels, servers.target), library)
        seconds = _TIMING_SECONDS, _TIMING_SECONDS
        run = servers.use(lambda each: each.run_network(library, imported.inputs, threads, seconds))
        comparison = check_outputs(
            imported.check, imported.network, run.outputs, "the library on the RPC server"
        )
    noise = NoiseWatch().complaint([run.samples], is_here=False)
    return Finished(comparison, run.samples, noise=noise)


def finish_foreign(
    imported: Imported,
    kernels: Mapping[Target, Sequence[CompiledKernel]],
    threads: int,
    output: Path | None,
    progress: Progress,
) -> Finished:
    """`kernels` are the same programs for this host, and then for a target that cannot run here."""
    host, target = kernels
    executable, architecture = executable_of(imported, kernels[host], host), architecture_of(target)
    outputs = run_in_process(executable)(imported.inputs)
    finished = Finished(
        check_outputs(imported.check, imported.network, outputs, "the compiled network", executable)
    )
    if output:
        with _checked_before_it_appears(output) as library:
            export(executable_of(imported, kernels[target], target), library)
            if architecture != architecture_of(host) and emulator_for(architecture):
                progress.note(f"Running the library once under qemu-{architecture}, which is slow")
                outputs = emulated_outputs(library, architecture, imported.inputs, threads)
                finished = Finished(
                    check_outputs(
                        imported.check, imported.network, outputs, "the emulated library"
                    ),
                    is_emulated=True,
                )
    return finished


@contextmanager
def _checked_before_it_appears(output: Path | None) -> Iterator[Path]:
    if output:
        with replacing(output) as draft:
            yield draft
    else:
        with temporary_folder() as folder:
            yield folder / "network.so"

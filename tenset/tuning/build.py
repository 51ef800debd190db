"""Phases 4 and 5. Link and export the network; then check it, and time it, on its device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tenset.backend.executable import Executable
from tenset.backend.export import export
from tenset.errors import TensetError
from tenset.measure.device import PATIENT_BUILD_SECONDS, Device
from tenset.measure.mismatch import check_outputs
from tenset.measure.network import NetworkJob, NetworkRun
from tenset.system.files import replacing, temporary_folder
from tenset.tuning.choose import Chosen

_TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Built:
    chosen: Chosen
    executable: Executable  # of the kernels that were checked
    library: Path | None  # a draft, for the device's target


@dataclass(frozen=True)
class Checked:
    chosen: Chosen
    run: NetworkRun


@contextmanager
def build_phase(chosen: Chosen, device: Device, output: Path | None) -> Iterator[Built]:
    """The library takes the name `output` only if the block, which checks it, ends well."""
    kernels = [each.kernel for each in chosen.winners]
    executable = chosen.imported.executable(kernels, device.kernel_target)
    shipped = executable if device.kernel_target == device.target else _rebuilt(chosen, device)
    device.rest()
    with ExitStack() as drafts:
        library = None
        if output:
            export(shipped, library := drafts.enter_context(replacing(output)))
        elif device.needs_library:
            export(shipped, library := drafts.enter_context(temporary_folder()) / "network.so")
        yield Built(chosen, executable, library)


def _rebuilt(chosen: Chosen, device: Device) -> Executable:
    programs = [(each.kernel.graph, each.program.steps) for each in chosen.winners]
    built, kernels = device.build(programs, device.target, PATIENT_BUILD_SECONDS), []
    for task, result in zip(chosen.imported.tasks, built, strict=True):
        if not result.compiled:
            raise TensetError(
                f"{task.name} does not compile for {device.target} ({result.message}); "
                "try another --seed"
            )
        kernels.append(result.compiled)
    return chosen.imported.executable(kernels, device.target)


def check_phase(built: Built, device: Device) -> Checked:
    imported, seconds = built.chosen.imported, (_TIMING_SECONDS, _TIMING_SECONDS)
    judge = partial(check_outputs, imported.check, imported.network)
    job = NetworkJob(
        built.library, built.executable, imported.inputs, judge, imported.check, seconds
    )
    return Checked(built.chosen, device.run_network(job))

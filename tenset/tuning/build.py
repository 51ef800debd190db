"""Phase 4. Link the network, and export it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tenset.backend.executable import Executable
from tenset.backend.export import export
from tenset.backend.link_open import link_open
from tenset.errors import TensetError
from tenset.measure.device import PATIENT_BUILD_SECONDS, Device
from tenset.program.machine import machine_of
from tenset.program.target import Target
from tenset.system.files import replacing, temporary_folder
from tenset.tuning.bounds import bounds_of
from tenset.tuning.choose import Chosen
from tenset.tuning.families import built_families


@dataclass(frozen=True)
class Built:
    chosen: Chosen
    executable: Executable  # of the kernels that were checked
    library: Path | None  # a draft, for the device's target


@contextmanager
def build_phase(chosen: Chosen, device: Device, output: Path | None) -> Iterator[Built]:
    """The library takes the name `output` only if the block, which checks it, ends well."""
    executable = _linked(chosen, device, device.kernel_target)
    is_same = device.kernel_target == device.target
    shipped = executable if is_same else _linked(chosen, device, device.target)
    device.rest()
    with ExitStack() as drafts:
        library = None
        if output:
            bounds = bounds_of(chosen, machine_of(device.target, device.threads))
            library = drafts.enter_context(replacing(output))
            export(replace(shipped, bounds=bounds), library)
        elif device.needs_library or not chosen.imported.network.is_fixed:
            export(shipped, library := drafts.enter_context(temporary_folder()) / "network.so")
        yield Built(chosen, executable, library)


def _linked(chosen: Chosen, device: Device, target: Target) -> Executable:
    if search := chosen.searched.open_search:
        return link_open(chosen.imported.network, built_families(search, device, target), target)
    if target != device.kernel_target:
        return _rebuilt(chosen, device)
    return chosen.imported.executable([each.kernel for each in chosen.winners], target)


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

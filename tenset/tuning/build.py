"""Phase 4. Link the network, and export it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tenset.backend.executable import Executable
from tenset.backend.export import export
from tenset.backend.link_open import link_open
from tenset.backend.output import Output, writing_output
from tenset.errors import TensetError
from tenset.measure.device import PATIENT_BUILD_SECONDS, Device
from tenset.program.machine import machine_of
from tenset.program.target import Target
from tenset.system.files import temporary_folder
from tenset.tuning.bounds import bounds_of
from tenset.tuning.choose import Chosen
from tenset.tuning.families import built_families


@dataclass(frozen=True)
class Built:
    chosen: Chosen
    executable: Executable  # of the kernels that were checked
    library: Path | None  # a draft, for the device's target
    shipped: Executable  # for the device's target
    output: Output | None


@contextmanager
def build_phase(
    chosen: Chosen, device: Device, path: Path | None, others: Sequence[Executable] = ()
) -> Iterator[Built]:
    """The output appears at `path` only if the block, which checks it, ends well. `others` are
    builds for other targets, to go in the same library."""
    executable = _linked(chosen, device, device.kernel_target)
    is_same = device.kernel_target == device.target
    shipped = executable if is_same else _linked(chosen, device, device.target)
    device.rest()
    shipped = replace(shipped, bounds=bounds_of(chosen, machine_of(device.target, device.threads)))
    with ExitStack() as drafts:
        library, output = None, None
        if path:
            output = drafts.enter_context(writing_output(path))
            export(shipped, library := output.draft, others, output.library_name)
        elif device.needs_library or not chosen.imported.network.is_fixed:
            export(shipped, library := drafts.enter_context(temporary_folder()) / "network.so")
        yield Built(chosen, executable, library, shipped, output)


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

"""Phase 5. Check the network, and time it, on its device."""

from dataclasses import dataclass
from functools import partial

from tenset.measure.device import Device
from tenset.measure.mismatch import check_outputs
from tenset.measure.network import NetworkJob, NetworkRun
from tenset.tuning.build import Built
from tenset.tuning.choose import Chosen

_TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Checked:
    chosen: Chosen
    run: NetworkRun


def check_phase(built: Built, device: Device) -> Checked:
    imported, seconds = built.chosen.imported, (_TIMING_SECONDS, _TIMING_SECONDS)
    judge = partial(check_outputs, imported.check, imported.network)
    job = NetworkJob(
        built.library, built.executable, imported.inputs, judge, imported.check, seconds
    )
    return Checked(built.chosen, device.run_network(job))

"""How much of the machine's peak of multiplications and additions a network reaches."""

from pathlib import Path

from tenset.frontend.importer import import_network
from tenset.frontend.source import ModelSource
from tenset.measure.device import DeviceOptions
from tenset.measure.devices import open_device
from tenset.measure.peak import Peak
from tenset.runtime.library import manifest_of

_TRIES = 10


def peak_gflops(threads: int) -> float:
    """The highest of several, since whatever else the machine does can only lower it."""
    with open_device(DeviceOptions(threads=threads)) as device:
        peak = Peak(device)
        return max(peak.gflops() for _ in range(_TRIES))


def direct_flops(model: Path, library: Path) -> int:
    """The operations of one call, as the file has them. A convolution that runs as Winograd's
    counts as the direct one, so a share can pass 100%. It is 0 where they depend on the data."""
    manifest = manifest_of(library)
    shapes = {port.name: port.shape for port in manifest.inputs}
    proto = ModelSource.of_file(model, str(model)).load()
    network = import_network(
        proto, str(model), shapes, input_values=manifest.input_values, unrolls=True, joins=False
    )
    return sum(node.graph.flops for node in network.nodes) if network.is_fixed else 0

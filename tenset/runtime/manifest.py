"""What an exported library says about itself: JSON in a section, readable without loading it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .errors import TensetError
from .ports import Port

# A library has the lowest that can describe it, so that older releases read it too: 1 for a fixed
# network, 2 for an open one, and 3 for a list of either, one for each target.
FORMAT_VERSION = 3
SECTION = ".tenset_manifest"

Ranges = Mapping[str, tuple[tuple[int, int], ...]]  # by input, the least and most of each axis


class Bounds(NamedTuple):
    """What the analytical estimate says of the kernels, for `bench --profile`."""

    cpu: str
    input_shapes: tuple[tuple[int, ...], ...]  # that the times are for
    kernels: Mapping[str, tuple[str, float]]  # what bounds it, and all its calls at one core's peak


@dataclass(frozen=True)
class Manifest:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    index_limits: Mapping[str, int]  # of integer inputs that index a table, such as token ids
    target: str
    cpu_features: tuple[str, ...]
    calls: tuple[str, ...]  # each one's task
    tvm_ffi_version: str
    input_values: Mapping[str, float] = field(default_factory=dict)  # that were compiled in
    is_open: bool = False  # whether it has open sizes or control flow
    open_ranges: Ranges = field(default_factory=dict)
    growing_axes: Mapping[str, int] = field(default_factory=dict)  # of inputs that are caches
    sample: Mapping[str, Any] = field(default_factory=dict)  # inputs that work, for `bench`
    constants_digest: str = ""  # of the quantized file that it was made from, for `bench`
    bounds: Bounds | None = None
    onnx: Mapping[str, Any] = field(default_factory=dict)  # the file's metadata

    @property
    def is_for_gpu(self) -> bool:
        return self.target.startswith("cuda")

    @property
    def ranges(self) -> Ranges:
        if self.is_open:
            return self.open_ranges
        return {port.name: tuple((size, size) for size in port.shape) for port in self.inputs}


def format_manifest(*builds: Manifest) -> str:
    """Of one build, or of several in the order in which they are preferred."""
    each = [*map(_fields_of, builds)]
    return json.dumps({"format_version": 3, "builds": each} if each[1:] else each[0])


def _fields_of(manifest: Manifest) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "format_version": 2 if manifest.is_open else 1,
        "inputs": [port._asdict() for port in manifest.inputs],
        "outputs": [port._asdict() for port in manifest.outputs],
        "index_limits": manifest.index_limits,
        "target": manifest.target,
        "cpu_features": manifest.cpu_features,
        "calls": manifest.calls,
        "tvm_ffi_version": manifest.tvm_ffi_version,
    }
    if manifest.is_open or manifest.input_values:
        fields["input_values"] = manifest.input_values
    if manifest.constants_digest:
        fields["constants_digest"] = manifest.constants_digest
    if manifest.bounds:
        fields["bounds"] = manifest.bounds._asdict()
    if manifest.onnx:
        fields["onnx"] = manifest.onnx
    if manifest.is_open:
        fields["ranges"] = manifest.ranges
        fields["growing_axes"] = manifest.growing_axes
        fields["sample"] = manifest.sample
    return fields


def parse_manifest(text: bytes) -> Sequence[Manifest]:
    """One for each build."""
    try:
        fields = json.loads(text)
        if fields["format_version"] > FORMAT_VERSION:
            raise TensetError(
                f"has format {fields['format_version']}, and this tenset reads up to "
                f"{FORMAT_VERSION}; upgrade tenset"
            )
        first, *others = fields["builds"] if fields["format_version"] == 3 else [fields]
        return [*map(_manifest, (first, *others))]
    except (ValueError, KeyError, TypeError) as error:
        raise TensetError("has a damaged manifest; copy or export it again") from error


def _manifest(fields: dict[str, Any]) -> Manifest:
    manifest = Manifest(
        tuple(map(_port, fields["inputs"])),
        tuple(map(_port, fields["outputs"])),
        dict(fields["index_limits"]),
        fields["target"],
        tuple(fields["cpu_features"]),
        tuple(fields["calls"]),
        fields["tvm_ffi_version"],
        dict(fields.get("input_values", {})),
        constants_digest=fields.get("constants_digest", ""),
        bounds=_bounds(fields["bounds"]) if "bounds" in fields else None,
        onnx=dict(fields.get("onnx", {})),
    )
    if fields["format_version"] < 2:
        return manifest
    ranges = {
        port.name: tuple((low, high) for low, high in fields["ranges"][port.name])
        for port in manifest.inputs
    }
    growing, sample = dict(fields["growing_axes"]), dict(fields["sample"])
    return replace(manifest, is_open=True, open_ranges=ranges, growing_axes=growing, sample=sample)


def _bounds(fields: dict[str, Any]) -> Bounds:
    kernels = {
        name: (str(x), float(seconds)) for name, (x, seconds) in dict(fields["kernels"]).items()
    }
    return Bounds(str(fields["cpu"]), tuple(map(tuple, fields["input_shapes"])), kernels)


def _port(fields: dict[str, Any]) -> Port:
    return Port(fields["name"], tuple(fields["shape"]), fields["dtype"])

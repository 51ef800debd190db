"""What an exported library says about itself: JSON in a section, readable without loading it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .errors import TensetError
from .ports import Port

FORMAT_VERSION = 1
SECTION = ".tenset_manifest"


@dataclass(frozen=True)
class Manifest:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    index_limits: Mapping[str, int]  # of integer inputs that index a table, such as token ids
    target: str
    cpu_features: tuple[str, ...]
    calls: tuple[str, ...]  # each one's task
    tvm_ffi_version: str


def format_manifest(manifest: Manifest) -> str:
    ports = {
        "inputs": [port._asdict() for port in manifest.inputs],
        "outputs": [port._asdict() for port in manifest.outputs],
    }
    return json.dumps({"format_version": FORMAT_VERSION} | asdict(manifest) | ports)


def parse_manifest(text: bytes) -> Manifest:
    try:
        fields = json.loads(text)
        if fields["format_version"] > FORMAT_VERSION:
            raise TensetError(
                f"has format {fields['format_version']}, and this tenset reads up to "
                f"{FORMAT_VERSION}; upgrade tenset"
            )
        return Manifest(
            tuple(map(_port, fields["inputs"])),
            tuple(map(_port, fields["outputs"])),
            dict(fields["index_limits"]),
            fields["target"],
            tuple(fields["cpu_features"]),
            tuple(fields["calls"]),
            fields["tvm_ffi_version"],
        )
    except (ValueError, KeyError, TypeError) as error:
        raise TensetError("has a damaged manifest; copy or export it again") from error


def _port(fields: dict[str, Any]) -> Port:
    return Port(fields["name"], tuple(fields["shape"]), fields["dtype"])

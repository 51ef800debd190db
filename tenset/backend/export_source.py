"""The C source that describes one network to the fixed driver, runtime/driver/driver.h."""

import math
import re
from collections.abc import Iterable

from tenset.backend.executable import Call, Executable, Place
from tenset.backend.storage import aligned
from tenset.backend.targets import architecture_of
from tenset.program.dtype import DType
from tenset.runtime.instructions import INSTRUCTION_SETS
from tenset.runtime.manifest import SECTION, Manifest, format_manifest
from tenset.runtime.ports import Port, describe

WEIGHTS_SECTION = ".tenset_weights"
_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}  # by a name less its bits


def network_source(executable: Executable, manifest: Manifest) -> str:
    """The weights are one byte here, which `export` replaces after linking."""
    ports = [("input", port) for port in executable.inputs]
    ports += [("output", port) for port in executable.outputs]
    flags = INSTRUCTION_SETS[architecture_of(executable.target)]
    features = (_braces([_string(name), *flags[name]]) for name in manifest.cpu_features)
    arities = {call.kernel.symbol: len(call.places) for call in executable.calls}
    functions = {symbol: f"kernel_{number}" for number, symbol in enumerate(arities)}
    declarations = "\n".join(
        f"int32_t {functions[symbol]}({', '.join(['const void *'] * arity)}) "
        f"__asm__({_string(symbol)});"
        for symbol, arity in arities.items()
    )
    cases = "\n".join(
        f"  case {number}: return {_call(call, functions[call.kernel.symbol], executable)};"
        for number, call in enumerate(executable.calls)
    )
    return f"""\
#include "driver.h"

__attribute__((section("{SECTION}")))
static const char manifest[] = {_string(format_manifest(manifest))};
__attribute__((section("{WEIGHTS_SECTION}"))) static const char weights[] = {{1}};

{declarations}

static const char *call(int number, void *const *ports, const char *weights, char *arena) {{
  switch (number) {{
{cases}
  }}
  return NULL;
}}

const Network tenset_network = {{
  .manifest = manifest,
  .input_count = {len(executable.inputs)},
  .port_count = {len(ports)},
  .call_count = {len(executable.calls)},
  .feature_count = {len(manifest.cpu_features)},
  .ports = {_array("Port", (_port(role, port) for role, port in ports))},
  .features = {_array("Feature", features)},
  .weights = weights,
  .weights_bytes = {aligned(executable.weights_bytes)},
  .arena_bytes = {executable.arena_bytes},
  .call = call,
}};
"""


def _string(text: str) -> str:
    """A literal in which no text can be code: all but plain characters are octal escapes."""
    escaped = re.sub(rb"[^\w ,.:\[\]{}-]", lambda found: b"\\%03o" % ord(found[0]), text.encode())
    return f'"{escaped.decode()}"'


def _braces(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def _array(element_type: str, values: Iterable[object]) -> str:
    values = list(values)
    return f"(const {element_type}[]){_braces(values)}" if values else "NULL"


def _port(role: str, port: Port) -> str:
    dtype = DType(port.dtype)
    label = _string(f"{role} {describe([port])}")
    element = (_DLPACK_CODES[dtype.rstrip("0123456789")], dtype.bits)
    size_bytes = math.prod(port.shape) * dtype.itemsize
    return _braces([label, *element, len(port.shape), _array("int64_t", port.shape), size_bytes])


def _address(place: Place, executable: Executable) -> str:
    if place.area in ("weights", "arena"):
        return f"{place.area} + {place.at}"
    return f"ports[{place.at + (len(executable.inputs) if place.area == 'output' else 0)}]"


def _call(call: Call, function: str, executable: Executable) -> str:
    """An expression whose value is the reason to end the run, or NULL."""
    addresses = [_address(place, executable) for place in call.places]
    failure = _string(f"the kernel of {call.name} failed")
    refusal = f"*(int32_t *)({addresses[-2]}) ? {_string(call.error)} : " if call.error else ""
    return f"{function}({', '.join(addresses)}) ? {failure} : {refusal}NULL"

"""The C source that describes one network to the fixed driver, runtime/driver/driver.h."""

import re
from collections.abc import Iterable, Mapping
from itertools import accumulate

from tenset.backend.executable import Call, Executable, Place, Script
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
    script = executable.script
    ports = manifest.inputs + manifest.outputs
    roles = ["input"] * len(manifest.inputs) + ["output"] * len(manifest.outputs)
    first_sizes = [0, *accumulate(len(port.shape) for port in ports)]
    room_axes = script.room_axes if script else [-1] * len(ports)
    flags = INSTRUCTION_SETS[architecture_of(executable.target)]
    features = (_braces([_string(name), *flags[name]]) for name in manifest.cpu_features)
    arities = {kernel.symbol: arity for kernel, arity in executable.kernels.items()}
    functions = {symbol: f"kernel_{number}" for number, symbol in enumerate(arities)}
    declarations = "\n".join(
        f"int32_t {functions[symbol]}({_parameters(arity)}) __asm__({_string(symbol)});"
        for symbol, arity in arities.items()
    )
    runner = ".run_open = tenset_run_open, .free_machine = tenset_free_machine"
    return f"""\
#include "{"open/open.h" if script else "driver.h"}"

__attribute__((section("{SECTION}")))
static const char manifest[] = {_string(format_manifest(manifest))};
__attribute__((section("{WEIGHTS_SECTION}"))) static const char weights[] = {{1}};

{declarations}

{_script_source(script, functions) if script else _calls_source(executable, functions)}

const Network tenset_network = {{
  .manifest = manifest,
  .input_count = {len(executable.inputs)},
  .port_count = {len(ports)},
  .size_count = {first_sizes[-1]},
  .call_count = {len(manifest.calls)},
  .feature_count = {len(manifest.cpu_features)},
  .ports = {_array("Port", map(_port, roles, ports, first_sizes, room_axes))},
  .features = {_array("Feature", features)},
  .weights = weights,
  .weights_bytes = {aligned(executable.weights_bytes)},
  .arena_bytes = {executable.arena_bytes},
  {runner if script else ".call = call"},
}};
"""


def _calls_source(executable: Executable, functions: Mapping[str, str]) -> str:
    cases = "\n".join(
        f"  case {number}: return {_call(call, functions[call.kernel.symbol], executable)};"
        for number, call in enumerate(executable.calls)
    )
    return f"""\
static const char *call(int number, void *const *ports, const char *weights, char *arena) {{
  switch (number) {{
{cases}
  }}
  return NULL;
}}"""


def _script_source(script: Script, functions: Mapping[str, str]) -> str:
    """Tables, which compile in a fraction of the time that code would take."""
    steps = "\n".join(
        f"  {kind}, {2 + len(operands)}, " + "".join(f"{operand:d}, " for operand in operands)
        for kind, operands in script.steps
    )
    cases = "\n".join(
        f"  case {arity}: return ((int32_t (*)({_parameters(arity)}))kernels[kernel])"
        f"({', '.join(f'arguments[{at}]' for at in range(arity))});"
        for arity in sorted({arity for _, arity in script.kernels})
    )
    kernels = [functions[kernel.symbol] for kernel, _ in script.kernels]
    natives = [f"tenset_{name}" for name in script.natives]
    return f"""\
{"".join(f"NativeFunction {name}; " for name in natives)}
static void *const kernels[] = {_braces([*kernels, "NULL"])};

static int32_t invoke(int kernel, int argument_count, void *const *arguments) {{
  switch (argument_count) {{
{cases}
  }}
  return -1;
}}

static const int32_t steps[] = {{
{steps}
}};

const Script tenset_script = {{
  .steps = steps,
  .slot_count = {len(script.first_slots)},
  .buffer_count = {script.buffer_count},
  .first_slots = {_array("int64_t", (f"{value % 2**64}u" for value in script.first_slots))},
  .weight_offsets = {_array("size_t", script.weight_offsets)},
  .messages = {_array("char *const", map(_string, script.messages))},
  .reals = {_array("double", map(_real, script.reals))},
  .natives = (NativeFunction *const[]){_braces([*natives, "NULL"])},
  .invoke = invoke,
}};"""


def _parameters(count: int) -> str:
    return ", ".join(["const void *"] * count)


def _real(value: float) -> str:
    text = float(value).hex()
    return text.replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')


def _string(text: str) -> str:
    """A literal in which no text can be code: all but plain characters are octal escapes."""
    escaped = re.sub(rb"[^\w ,.:\[\]{}-]", lambda found: b"\\%03o" % ord(found[0]), text.encode())
    return f'"{escaped.decode()}"'


def _braces(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def _array(element_type: str, values: Iterable[object]) -> str:
    values = list(values)
    return f"(const {element_type}[]){_braces(values)}" if values else "NULL"


def _port(role: str, port: Port, first_size: int, room_axis: int) -> str:
    dtype = DType(port.dtype)
    texts = _string(f"{role} {port.name!r}"), _string(f"{role} {describe([port])}")
    element = (_DLPACK_CODES[dtype.rstrip("0123456789")], dtype.bits)
    shape = _array("int64_t", (-1 if isinstance(size, str) else size for size in port.shape))
    return _braces([*texts, *element, len(port.shape), shape, first_size, room_axis])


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

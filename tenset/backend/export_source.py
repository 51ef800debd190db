"""The C source that describes a network to the fixed driver, runtime/driver/driver.h."""

from collections.abc import Iterator, Mapping, Sequence

from tenset.backend.c_text import array_of, braces, string_of
from tenset.backend.cuda.export_source import session_bytes
from tenset.backend.executable import Call, Executable, Place, Script
from tenset.backend.joined_weights import JoinedWeights
from tenset.backend.targets import architecture_of
from tenset.program.dtype import DType
from tenset.runtime.instructions import INSTRUCTION_SETS
from tenset.runtime.manifest import SECTION, Manifest, format_manifest
from tenset.runtime.ports import describe
from tenset.runtime.ties import default_ties, starts_empty

WEIGHTS_SECTION = ".tenset_weights"
_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}  # by a name less its bits


def network_source(joined: JoinedWeights, manifests: Sequence[Manifest]) -> str:
    """The weights are one byte here, which `export` replaces after linking."""
    builds = joined.builds
    for_cpus = [each for each in builds if not each.target.is_gpu]
    arities = {kernel.symbol: arity for each in for_cpus for kernel, arity in each.kernels.items()}
    header = "open/open.h" if any(each.script for each in builds) else "driver.h"
    functions = {symbol: f"kernel_{number}" for number, symbol in enumerate(arities)}
    declarations = "\n".join(
        f"int32_t {functions[symbol]}({_parameters(arity)}) __asm__({string_of(symbol)});"
        for symbol, arity in arities.items()
    )
    sources = "\n\n".join(
        _build_source(joined, number, manifests, functions) for number in range(len(builds))
    )
    addresses = [f"&network_{number}" for number in range(len(builds))]
    return f"""\
#include "{header if for_cpus else "cuda/gpu.h"}"

__attribute__((section("{SECTION}"), used))
static const char manifest[] = {string_of(format_manifest(*manifests))};
__attribute__((section("{WEIGHTS_SECTION}"))) static const char weights[] = {{1}};

{declarations}

{sources}

const Network *const tenset_builds[] = {braces([*addresses, "NULL"])};
"""


def _build_source(
    joined: JoinedWeights, number: int, manifests: Sequence[Manifest], functions: Mapping[str, str]
) -> str:
    executable, manifest = joined.builds[number], manifests[number]
    ports = manifest.inputs + manifest.outputs
    flags = INSTRUCTION_SETS[architecture_of(executable.target)]
    features = (braces([string_of(name), *flags[name]]) for name in manifest.cpu_features)
    spans = [braces(span) for span, readers in joined.readers.items() if number in readers]
    arena_bytes = executable.arena_bytes
    if script := executable.script:
        code = _script_source(script, functions, number)
        runner = f".script = &script_{number}, .run_open = tenset_run_open, "
        runner += ".free_machine = tenset_free_machine"
    elif executable.target.is_gpu:
        code, runner, arena_bytes = "", ".gpu = &tenset_cuda", session_bytes(executable)
    else:
        code, runner = _calls_source(executable, functions, number), f".call = call_{number}"
    return f"""\
{code}

static const Network network_{number} = {{
  .manifest = {string_of(format_manifest(manifest)) if manifests[1:] else "manifest"},
  .input_count = {len(manifest.inputs)},
  .port_count = {len(ports)},
  .size_count = {sum(len(port.shape) for port in ports)},
  .call_count = {len(manifest.calls)},
  .feature_count = {len(manifest.cpu_features)},
  .span_count = {len(spans)},
  .ports = {array_of("Port", _ports(manifest, script.room_axes if script else [-1] * len(ports)))},
  .features = {array_of("Feature", features)},
  .weights = weights,
  .spans = {array_of("Span", spans)},
  .weights_bytes = {joined.size_bytes},
  .arena_bytes = {arena_bytes},
  {runner},
}};"""


def _calls_source(executable: Executable, functions: Mapping[str, str], build: int) -> str:
    cases = "\n".join(
        f"  case {number}: return {_call(call, functions[call.kernel.symbol], executable)};"
        for number, call in enumerate(executable.calls)
    )
    return f"""\
static const char *call_{build}(int number, void *const *ports, const char *weights, char *arena) {{
  switch (number) {{
{cases}
  }}
  return NULL;
}}"""


def _script_source(script: Script, functions: Mapping[str, str], build: int) -> str:
    """Tables, which compile in a fraction of the time that code would take."""
    steps = "\n".join(
        f"  {kind}, {2 + len(operands)}, " + "".join(f"{operand:d}, " for operand in operands)
        for kind, operands in script.steps
    )
    cases = "\n".join(
        f"  case {arity}: return ((int32_t (*)({_parameters(arity)}))kernels_{build}[kernel])"
        f"({', '.join(f'arguments[{at}]' for at in range(arity))});"
        for arity in sorted({arity for _, arity in script.kernels})
    )
    kernels = [functions[kernel.symbol] for kernel, _ in script.kernels]
    natives = [f"tenset_{name}" for name in script.natives]
    return f"""\
{"".join(f"NativeFunction {name}; " for name in natives)}
static void *const kernels_{build}[] = {braces([*kernels, "NULL"])};

static int32_t invoke_{build}(int kernel, int argument_count, void *const *arguments) {{
  switch (argument_count) {{
{cases}
  }}
  return -1;
}}

static const int32_t steps_{build}[] = {{
{steps}
}};

static const Script script_{build} = {{
  .steps = steps_{build},
  .slot_count = {len(script.first_slots)},
  .buffer_count = {script.buffer_count},
  .first_slots = {array_of("int64_t", (f"{value % 2**64}u" for value in script.first_slots))},
  .weight_offsets = {array_of("size_t", script.weight_offsets)},
  .messages = {array_of("char *const", map(string_of, script.messages))},
  .reals = {array_of("double", map(_real, script.reals))},
  .natives = (NativeFunction *const[]){braces([*natives, "NULL"])},
  .invoke = invoke_{build},
}};"""


def _parameters(count: int) -> str:
    return ", ".join(["const void *"] * count)


def _real(value: float) -> str:
    text = float(value).hex()
    return text.replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')


def _ports(manifest: Manifest, room_axes: Sequence[int]) -> Iterator[str]:
    numbers = {port.name: number for number, port in enumerate(manifest.inputs)}
    ties, ranges, first_size = default_ties(manifest), manifest.ranges, 0
    for number, port in enumerate(manifest.inputs + manifest.outputs):
        is_input, dtype, rank = number < len(numbers), DType(port.dtype), len(port.shape)
        role = "input" if is_input else "output"
        texts = string_of(f"{role} {port.name!r}"), string_of(f"{role} {describe([port])}")
        element = (_DLPACK_CODES[dtype.rstrip("0123456789")], dtype.bits)
        shape = array_of("int64_t", (-1 if isinstance(size, str) else size for size in port.shape))
        past = -1 if is_input or port.name not in ties else numbers[ties[port.name]]
        empty = sum(1 << x for x in range(rank) if is_input and starts_empty(manifest, port, x))
        names = array_of(
            "char *const", (string_of(x if isinstance(x, str) else "") for x in port.shape)
        )
        ends = [
            array_of("int64_t", (x[at] for x in ranges[port.name])) for at in (0, 1) if is_input
        ]
        kind = string_of(dtype), f"TENSET_{dtype.upper()}", dtype.itemsize
        shown = braces([string_of(port.name), *kind, rank, shape, names, *ends])
        layout = rank, shape, first_size, room_axes[number]
        yield braces([*texts, *element, *layout, past, empty, shown])
        first_size += rank


def _address(place: Place, executable: Executable) -> str:
    if place.area in ("weights", "arena"):
        return f"{place.area} + {place.at}"
    return f"ports[{place.at + (len(executable.inputs) if place.area == 'output' else 0)}]"


def _call(call: Call, function: str, executable: Executable) -> str:
    """An expression whose value is the reason to end the run, or NULL."""
    addresses = [_address(place, executable) for place in call.places]
    failure = string_of(f"the kernel of {call.name} failed")
    refusal = f"*(int32_t *)({addresses[-2]}) ? {string_of(call.error)} : " if call.error else ""
    return f"{function}({', '.join(addresses)}) ? {failure} : {refusal}NULL"

"""This CPU's target, the targets that users name, and whether this CPU can run their code.

Only `architecture_of` works without importing TVM's compiler.
"""

import ctypes
import difflib
import functools
import os
import platform
import re
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tenset.errors import TensetError
from tenset.program.gpus import capability_of
from tenset.program.machine import machine_of
from tenset.program.target import Target, parse_target
from tenset.runtime.instructions import INSTRUCTION_SETS, SPARE_SETS

_CODE_OPTIONS = ("mcpu", "mattr", "mtriple", "mfloat-abi", "mabi")
# Old TVM's strings carry these, and they change nothing in our code.
_OTHER_OPTIONS = (
    "model", "keys", "libs", "device", "tag", "num-cores", "link-params", "system-lib", "runtime",
    "unpacked-api", "interface-api", "executor", "opt-level",
)  # fmt: skip
_GPU_OPTIONS = (
    "arch", "multiprocessors", "mtriple", "max_num_threads", "thread_warp_size",
    "max_threads_per_block", "max_shared_memory_per_block", "registers_per_block",
)  # fmt: skip


@functools.cache
def host_target() -> Target:
    import llvmlite.binding as llvm

    features = {name for name, is_there in _host_features().items() if is_there}
    # LLVM does not report all that a name implies.
    features |= INSTRUCTION_SETS.get(platform.machine(), {}).keys() - _host_features().keys()
    target = target_for(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    return target.with_options(model=_host_model())


def target_for(triple: str, cpu: str, features: Set[str]) -> Target:
    """For a machine on which LLVM finds that CPU, and which has those instruction sets."""
    target = Target("llvm")
    if not (triple.startswith("x86_64") and platform.machine() == "x86_64"):
        target = target.with_options(mtriple=triple)
    if cpu and _codegen().llvm_is_valid_cpu(cpu, triple):
        target = target.with_options(mcpu=cpu)
    # A virtual machine may hide what the name implies, or be newer than every name.
    implied = _implied_sets(target)
    wide = [name for name in ("avx2", "fma", "avx512f") if name in features]
    target = _with_attributes(target, [f"+{name}" for name in wide if name not in implied])
    missing = [name for name in _implied_sets(target) if name not in features]
    return _with_visible_lanes(_with_attributes(target, [f"-{name}" for name in missing]))


def resolve_target(text: str | None, model: str | None = None, takes_gpu: bool = False) -> Target:
    """The target that a user typed, checked. None and "native" mean this host.

    Where it names no -model, it gets `model`, or else this host's; a GPU's device does that.
    """
    if text is None or text.strip() == "native":
        return host_target()
    target = parse_target(text)
    is_gpu = takes_gpu and target.is_gpu
    if problem := (_problem_with_gpu if is_gpu else _problem_with_words)(target):
        raise TensetError(f"target {text!r}: {problem}")
    if is_gpu:
        return target
    if target.option("mcpu") == "native":
        host, rest = host_target(), dict(target.options)
        del rest["mcpu"]
        rest.pop("mattr", None)
        target = _with_attributes(host.with_options(**rest), _attributes(target))
    if problem := _problem_with_names(target):
        raise TensetError(f"target {text!r}: {problem}")
    model = target.option("model") or (_host_model() if model is None else model)
    target = _with_visible_lanes(target)
    return target.with_options(model=model) if model else target


def tvm_target(target: Target) -> dict[str, Any]:
    """The argument of `tvm.target.Target`. Its code needs no more than `required_features`."""
    return _tvm_options(_without_spare_sets(target))


def architecture_of(target: Target) -> str:
    name = target.option("mtriple").partition("-")[0] or platform.machine()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def required_features(target: Target) -> list[str]:
    """The optional instruction sets that a kernel for this target may use."""
    return [] if target.is_gpu else _implied_sets(_without_spare_sets(target))


def preference(target: Target) -> tuple[int, int]:
    """Sorts the targets of one library: wider vectors first, and then more instruction sets."""
    return -machine_of(target, 1).lanes, -len(required_features(target))


def with_dot_products(target: Target) -> Target:
    """For a quantized network: it asks for the best dot-product instructions that the CPU has,
    which are spare otherwise. So logs name them, and libraries check for them."""
    from tenset.backend.dots import FEATURES

    best = [name for name in FEATURES if name in _implied_sets(target)][:1]
    return _with_attributes(target, [f"+{x}" for x in best if x not in required_features(target)])


def dots_of(target: Target) -> frozenset[str]:
    """The operations of program/dots.py that its code has instructions for."""
    from tenset.backend.dots import dots_with

    return frozenset() if target.is_gpu else dots_with(required_features(target))


@functools.cache
def converts_float16(target: Target) -> bool:
    """Whether it has instructions between float16 and float32."""
    return architecture_of(target) == "aarch64" or "f16c" in required_features(target)


def missing_features(target: Target) -> list[str]:
    """What this host lacks to run the target's code: instruction sets, or the architecture."""
    if architecture_of(target) != platform.machine():
        return [architecture_of(target)]
    return [name for name in required_features(target) if not _host_features().get(name, True)]


def _implied_sets(target: Target) -> list[str]:
    features = _llvm_features(target)
    return [name for name in INSTRUCTION_SETS.get(architecture_of(target), {}) if name in features]


@functools.cache
def _without_spare_sets(target: Target) -> Target:
    """For LLVM alone: logs and manifests keep the target as it was given."""
    architecture, implied = architecture_of(target), _implied_sets(target)
    spare = SPARE_SETS.get(architecture, ())
    wanted = [name for name in implied if name not in spare or f"+{name}" in _attributes(target)]
    if "fma4" in implied and "fma" not in implied:  # Bulldozer has no other fused multiply-add
        wanted.append("fma4")
    # To switch a set off is to lose all that build on it, as SVE does on fullfp16.
    bare = Target("llvm", (("mtriple", f"{architecture}-linux-gnu"),))
    needed = _llvm_features(_with_attributes(bare, [f"+{name}" for name in wanted]))
    unneeded = _llvm_features(target) - needed
    return _with_attributes(target, [f"-{name}" for name in spare if name in unneeded])


def _problem_with_gpu(target: Target) -> str:
    options, example = dict(target.options), '"cuda -arch=sm_90"'
    if target.kind != "cuda":
        return f"of GPUs, tenset compiles only for NVIDIA's; write it like {example}"
    for name in (each for each in options if each not in _GPU_OPTIONS + _OTHER_OPTIONS):
        return f"there is no option -{name}; use -arch, -multiprocessors, -mtriple or -model"
    if not capability_of(options.get("arch", "sm_90")):
        return f"{options['arch']!r} is not an architecture; write it like {example}"
    if not re.fullmatch(r"[1-9]\d{0,3}", options.get("multiprocessors", "1"), re.ASCII):
        return "-multiprocessors must be a whole number from 1 to 9999"
    return _problem_with_names(Target("llvm", (("mtriple", target.option("mtriple")),)))


def _problem_with_words(target: Target) -> str:
    if target.is_gpu:
        return "this is for CPUs only; name one, or give a GPU as the --target of 'tenset tune'"
    if target.kind != "llvm":
        examples = '"llvm -mcpu=skylake-avx512" or "cuda -arch=sm_90"'
        return f"its kind must be llvm, or cuda for a GPU; write it like {examples}"
    for name, _ in target.options:
        if name not in _CODE_OPTIONS + _OTHER_OPTIONS:
            return f"there is no option -{name}; use -mcpu, -mattr, -mtriple or -model"
    for attribute in _attributes(target):
        if not re.fullmatch(r"[+-][\w.-]+", attribute):
            return f"{attribute!r} is not a feature with its sign; write it like -mattr=+avx2,+fma"
    return ""


def _problem_with_names(target: Target) -> str:
    """LLVM only warns of a name that it does not know, and then compiles for the baseline."""
    architecture = architecture_of(target)
    if architecture not in INSTRUCTION_SETS:
        return f"cannot compile for {architecture!r}; use an -mtriple of x86_64 or aarch64"
    if re.search("apple|darwin|windows|mingw|bsd", target.option("mtriple")):
        return f"tenset compiles for Linux only; use -mtriple={architecture}-linux-gnu"
    bare = Target("llvm", (("mtriple", f"{architecture}-linux-gnu"),))
    cpu = target.option("mcpu")
    if cpu and not _codegen().llvm_is_valid_cpu(cpu, bare.option("mtriple")):
        for triple in (f"{other}-linux-gnu" for other in INSTRUCTION_SETS):
            if _codegen().llvm_is_valid_cpu(cpu, triple):
                return f"{cpu} is no {architecture} CPU; give -mtriple={triple} with it"
        known = map(str, _codegen().llvm_get_cpu_archlist(_as_tvm(bare)))
        close = difflib.get_close_matches(cpu, list(known), 1, 0.7)
        advice = f"did you mean {close[0]}?" if close else "leave --target out for this CPU"
        return f"LLVM knows no {architecture} CPU called {cpu!r}; {advice}"
    if cpu and architecture == "x86_64" and "64bit" not in _llvm_features(target):
        return f"{cpu} is a 32-bit CPU; name a 64-bit one, such as x86-64"
    for attribute in _attributes(target):
        if attribute[1:] not in _llvm_features(bare.with_options(mattr=f"+{attribute[1:]}")):
            return f"LLVM knows no {architecture} feature called {attribute[1:]!r}; check -mattr"
    return ""


def _attributes(target: Target) -> list[str]:
    return [attribute for attribute in target.option("mattr").split(",") if attribute]


def _with_attributes(target: Target, more: list[str]) -> Target:
    return target.with_options(mattr=",".join(_attributes(target) + more)) if more else target


def _with_visible_lanes(target: Target) -> Target:
    """Spells out the vector width where `machine_of`, which has only tables, would get it wrong."""
    features = required_features(target)
    lanes = 16 if "avx512f" in features else 8 if "avx" in features else 4
    seen = machine_of(target, 1).lanes
    if seen > lanes:
        return _with_attributes(target, ["-avx512f" if lanes == 8 else "-avx"])
    if seen < lanes:
        wide = ("avx512f",) if lanes == 16 else ("avx2", "fma") if "avx2" in features else ("avx",)
        return _with_attributes(target, [f"+{name}" for name in wide if name in features])
    return target


def _host_model() -> str:
    import llvmlite.binding as llvm

    return model_name(Path("/proc/cpuinfo").read_text(), llvm.get_host_cpu_name())


def model_name(cpuinfo: str, generation: str) -> str:
    found = re.search(r"^model name\s*:(.*)", cpuinfo, re.MULTILINE)
    return _model_name(found[1] if found else "", generation)


def _model_name(brand: str, generation: str) -> str:
    """Such as "intel-xeon-platinum-8124m"."""
    name = re.sub(r"\((r|tm)\)|@.*|\b(cpu|processor|\d+-cores?)\b", " ", brand.lower())
    if not re.search(r"\d", name):  # virtual machines give many generations one name
        name += f" {generation}"
    return "-".join(re.findall(r"[a-z0-9]+", name))


@functools.cache
def _host_features() -> dict[str, bool]:
    import llvmlite.binding as llvm

    features = dict(llvm.get_host_cpu_features())
    if platform.machine() == "aarch64":  # LLVM does not ask, and Linux before 6.3 hides it
        flag, getauxval = INSTRUCTION_SETS["aarch64"]["cssc"], ctypes.CDLL(None).getauxval
        getauxval.restype = ctypes.c_ulong
        features["cssc"] = bool(getauxval(ctypes.c_ulong(flag.leaf)) >> flag.bit & 1)
    return features


def _codegen() -> Any:
    from tvm.target import codegen

    return codegen


def _tvm_options(target: Target) -> dict[str, Any]:
    options: dict[str, Any] = {
        name: value for name, value in target.options if name in _CODE_OPTIONS and value
    }
    if "mattr" in options:
        options["mattr"] = _attributes(target)
    return {"kind": target.kind, **options}


def _as_tvm(target: Target) -> Any:
    import tvm

    return tvm.target.Target(_tvm_options(target))


@functools.cache
def _llvm_features(target: Target) -> frozenset[str]:
    codegen = _codegen()
    with _muted_stderr():
        return frozenset(map(str, codegen.llvm_get_cpu_features(_as_tvm(target))))


@contextmanager
def _muted_stderr() -> Iterator[None]:
    """LLVM writes its warnings straight to the descriptor."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)

"""The CPUs that this host can stand in for, by running only their instructions."""

import platform
import re
from dataclasses import dataclass

from tenset import TensetError
from tenset.backend.targets import (
    host_target,
    missing_features,
    required_features,
    resolve_target,
    with_dot_products,
)
from tenset.program.target import Target

_WITHOUT_VNNI = ("llvm -mcpu=skylake-avx512", "llvm -mcpu=znver3")
# oneDNN's name for each level, the highest first, and what a target has that reaches it.
_LEVELS = {
    "AVX512_CORE_VNNI": "avx512vnni",
    "AVX512_CORE": "avx512f",
    "AVX2_VNNI": "avxvnni",
    "AVX2": "avx2",
    "SSE41": "sse4.1",
}


@dataclass(frozen=True)
class Cpu:
    target: str
    level: str | None  # unknown but on x86
    is_below_host: bool  # OpenVINO can be held to its level, but ONNX Runtime cannot

    @property
    def name(self) -> str:
        """For files and tables."""
        return re.sub(r"[^\w+]+", "-", self.target.removeprefix("llvm -mcpu="))

    @property
    def lacks_vnni(self) -> bool:
        return self.level is not None and "VNNI" not in self.level


def cpu_for(text: str) -> Cpu:
    target = with_dot_products(resolve_target(text))
    if missing := missing_features(target):
        raise TensetError(f"this host cannot run {text!r}, since it lacks {', '.join(missing)}")
    return Cpu(text, _level(target), _level(target) != _level(with_dot_products(host_target())))


def older_cpus() -> list[Cpu]:
    """Those without VNNI that differ from this host, and that it can run."""
    if platform.machine() != "x86_64":
        return []
    runnable = (text for text in _WITHOUT_VNNI if not missing_features(resolve_target(text)))
    return [cpu for cpu in map(cpu_for, runnable) if cpu.is_below_host]


def _level(target: Target) -> str | None:
    features = required_features(target)
    return next((level for level, feature in _LEVELS.items() if feature in features), None)

"""TVM's old target strings, such as "llvm -mcpu=skylake-avx512", which every record carries."""

import shlex
from dataclasses import dataclass

from tenset.errors import TensetError

_GPU_KINDS = ("cuda", "nvptx", "rocm", "metal", "opencl", "vulkan", "webgpu")


@dataclass(frozen=True)
class Target:
    kind: str
    options: tuple[tuple[str, str], ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.kind in _GPU_KINDS

    def option(self, name: str, default: str = "") -> str:
        return dict(self.options).get(name, default)

    def with_options(self, **options: str) -> "Target":
        return Target(self.kind, tuple((dict(self.options) | options).items()))

    def __str__(self) -> str:
        flags = (f"-{name}={shlex.quote(value)}" for name, value in self.options)
        return " ".join([self.kind, *flags])


def parse_target(text: str) -> Target:
    advice = 'write it like "llvm -mcpu=skylake-avx512"'
    try:
        kind, *words = shlex.split(text)
    except ValueError as error:
        raise TensetError(f"target {text!r} cannot be read; {advice}") from error
    options: dict[str, str] = {}
    name = ""
    for word in words:
        if word.startswith("-"):
            name, has_value, value = word.lstrip("-").partition("=")
            options[name] = value if has_value else "1"
            name = "" if has_value else name
        elif name:  # TVM also took "-mcpu skylake"
            options[name], name = word, ""
        else:
            raise TensetError(f"target {text!r} has a stray {word!r}; {advice}")
    return Target(kind, tuple(options.items()))

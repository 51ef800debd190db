"""Make a neural network fast on a CPU in minutes."""

from typing import TYPE_CHECKING, Any

from tenset.errors import TensetError

if TYPE_CHECKING:
    from tenset.runtime.library import load

__all__ = ["TensetError", "load"]


def __getattr__(name: str) -> Any:
    """`load` needs NumPy, which `tenset --help` must not wait for."""
    if name == "load":
        from tenset.runtime.library import load

        return load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

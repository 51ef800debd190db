"""Which argument of a call is which input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .errors import TensetError
from .ports import Port, bind


class Signature:
    def __init__(
        self, ports: Sequence[Port], input_values: Mapping[str, float], tied: Sequence[str] = ()
    ) -> None:
        self._ports, self._input_values, self._tied = ports, input_values, tied
        self._names = [port.name for port in ports]
        self._name_set = set(self._names)

    def bind(self, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[Sequence, Any]:
        """A value for each port, and the argument `out` or None."""
        names, out = self._names, None
        if not named and len(positional) == len(names) != 1:
            return positional, out
        feed: Mapping[str, Any] = {}
        if len(positional) == 1 and isinstance(positional[0], Mapping):
            feed, positional = positional[0], ()
        if "out" in named and ("out" in feed or "out" not in names[len(positional) :]):
            out = (named := dict(named)).pop("out")
        if feed and named:
            if twice := [name for name in named if name in feed]:
                raise TensetError(f"input {twice[0]!r} is given twice; give it once")
            feed = {**feed, **named}
        named = feed or named
        if not named and len(positional) == len(names):
            return positional, out
        if not positional and named.keys() == self._name_set:
            return [named[name] for name in names], out
        rest = {name: value for name, value in named.items() if self._is_open(name, value)}
        return bind(self._ports, positional, rest), out

    def _is_open(self, name: str, value: Any) -> bool:
        """Not for an input whose value was compiled in, which must then be that."""
        if name in self._tied:
            raise TensetError(
                f"input {name!r} is tied, so the state holds it; leave it out, or pass it to reset"
            )
        if name not in self._input_values:
            return True
        fixed = self._input_values[name]
        if not _is_same(value, fixed):
            raise TensetError(
                f"input {name!r} was fixed at {fixed} by --input-value; "
                "pass that or leave it out, or tune again without the flag"
            )
        return False


def _is_same(value: Any, fixed: float) -> bool:
    """0.1 is the same as its float32, and NaN as NaN."""
    try:
        given = np.asarray(value).item()
    except (TypeError, ValueError):
        return False
    if given == fixed or not (isinstance(fixed, float) and isinstance(given, float)):
        return bool(given == fixed)
    with np.errstate(over="ignore"):
        rounded = [float(kind(given)) for kind in (np.float32, np.float16)]
    return bool(np.isnan([given, fixed]).all()) or fixed in rounded

"""The config that a template is handed: it defines the knobs, and gives this config's values."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from tenset.api.arguments import whole_number
from tenset.api.schedule import LoopName, Schedule, StageName, named
from tenset.errors import TensetError
from tenset.program.steps import MAX_EXTENT
from tenset.templates import knobs
from tenset.templates.knobs import ANNOTATE_POLICIES, SPLIT_POLICIES, Knob

_MAX_LOOPS = 20  # of one knob


@dataclass(frozen=True)
class Value:
    val: Any


@dataclass(frozen=True)
class Split:
    size: tuple[int, ...]  # the loops' lengths, outermost first; -1 is whatever is left

    def apply(self, program: Schedule, stage: StageName, loop: LoopName) -> list[str]:
        """Returns the new loops."""
        return program.split(stage, loop, self.size[1:])


@dataclass(frozen=True)
class Order:
    perm: tuple[int, ...]

    def apply(self, program: Schedule, stage: StageName, loops: Sequence[LoopName]) -> list[str]:
        """The loops swap places among themselves, and others stay. Returns them in their order."""
        names = program.loops(stage)
        loops = [names[program._find(stage, each)[1]] for each in _counted(loops, self.perm)]
        ordered = [loops[position] for position in self.perm]
        following = iter(ordered)
        program.reorder(stage, [next(following) if each in loops else each for each in names])
        return ordered


@dataclass(frozen=True)
class Annotations:
    anns: tuple[str, ...]

    def apply(self, program: Schedule, stage: StageName, loops: Sequence[LoopName]) -> None:
        for loop, name in zip(_counted(loops, self.anns), self.anns, strict=True):
            if name != "none":
                (program.unroll if name == "unroll" else program.vectorize)(stage, loop)


def _counted(loops: Sequence[Any], values: Sequence[Any]) -> Sequence[Any]:
    if len(loops) != len(values):
        raise TensetError(f"a knob of {len(values)} loops was applied to {list(loops)}; match them")
    return loops


_ENTITIES: dict[str, Callable[[Any], Any]] = {
    "ot": Value,
    "sp": Split,
    "re": Order,
    "an": Annotations,
}


class Config:
    """One value for each knob. `config[name]` is what defining that knob returned."""

    def __init__(
        self,
        defined: dict[str, Knob],
        values: Mapping[str, Any],
        index: int = 0,
        choose: Callable[[int], int] | None = None,
    ) -> None:
        """With `choose`, the space is not known yet, and `defined` gets each new knob."""
        self._knobs, self._values, self._choose, self.index = defined, dict(values), choose, index
        self._seen: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise TensetError(f"there is no knob {name!r}; define it before its first use")
        return _ENTITIES[self._knobs[name].kind](self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._values == other._values

    def __hash__(self) -> int:
        return hash(str(self._values))

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self._values.items())
        return f"<Config {self.index}: {values}>"

    def define_knob(self, name: str, candidate: Sequence[Any]) -> Value:
        """One of the candidates, which a log must be able to hold as JSON."""

        def knob() -> Knob:
            if isinstance(candidate, range):
                return knobs.Listed(candidate)
            if isinstance(candidate, str) or not hasattr(candidate, "__iter__"):
                raise TensetError("needs a list of candidates")
            values = list(candidate.tolist() if hasattr(candidate, "tolist") else candidate)
            return knobs.Listed(list({json_text(value): value for value in values}.values()))

        return self._define(name, knob)

    def define_split(
        self,
        name: str,
        axis: Any,
        num_outputs: int = 2,
        policy: str = "factors",
        *,
        filter: Callable[[Split], bool] | None = None,
        max_factor: int | None = None,
        no_tail: bool = False,
        candidate: Sequence[Sequence[int]] = (),
    ) -> Split:
        """A split of `axis`, which is an extent or a te axis, into `num_outputs` loops."""

        def knob() -> Knob:
            if isinstance(axis, str):
                raise TensetError(f"needs an extent or a te axis, not the name {axis!r}")
            extent = int(axis.dom.extent) if hasattr(axis, "dom") else axis
            extent = whole_number("its extent", extent, most=MAX_EXTENT)
            parts = whole_number("num_outputs", num_outputs, 2, _MAX_LOOPS)
            if _checked(policy, SPLIT_POLICIES, candidate) == "candidate":
                options = [_split_of(each, extent, parts) for each in candidate]
            else:
                most = math.inf if max_factor is None else whole_number("max_factor", max_factor)
                options = list(knobs.splits_of(extent, parts, policy, most, no_tail))
            kept = (each for each in options if not filter or filter(Split(each)))
            return knobs.Splits(list(dict.fromkeys(kept)))

        return self._define(name, knob)

    def define_reorder(
        self,
        name: str,
        loops: Sequence[LoopName],
        policy: str = "all",
        *,
        candidate: Sequence[Sequence[LoopName]] = (),
    ) -> Order:
        """An order of `loops`: any, the one given ("identity"), or one of `candidate`."""

        def knob() -> Knob:
            count, names = _count_of(loops), [*map(named, loops)]
            if _checked(policy, ("all", "identity", "candidate"), candidate) == "all":
                return knobs.AllOrders(count)
            orders = [names] if policy == "identity" else [[*map(named, o)] for o in candidate]
            if any(Counter(order) != Counter(names) for order in orders):
                raise TensetError(f"has a candidate that is no order of {names}")
            return knobs.Orders([*dict.fromkeys(tuple(map(names.index, o)) for o in orders)])

        return self._define(name, knob)

    def define_annotate(
        self, name: str, loops: Sequence[LoopName], policy: str = "try_unroll"
    ) -> Annotations:
        """Any of `loops` unrolled, one of them vectorized ("try_vec"), or both."""
        return self._define(
            name, lambda: knobs.Annotations(_count_of(loops), _checked(policy, ANNOTATE_POLICIES))
        )

    def _define(self, name: str, make: Callable[[], Knob]) -> Any:
        """The options are worked out once for a task, however many configs follow."""
        if not isinstance(name, str):
            raise TensetError(f"a knob's name comes first, and is a string, not {name!r}")
        if name in self._seen:
            raise TensetError(f"knob {name!r} is defined twice; config[{name!r}] gives it again")
        self._seen.add(name)
        if name not in self._knobs:
            if not self._choose:
                raise TensetError(
                    f"knob {name!r} is defined for some configs only; define it for all"
                )
            try:
                knob = make()
            except TensetError as error:
                raise TensetError(f"knob {name!r}: {error}") from None
            if not knob.size:
                raise TensetError(
                    f"knob {name!r} has no options; give it some, or loosen its filter"
                )
            self._knobs[name] = knob
        if self._choose:
            self._values[name] = self._knobs[name].value(self._choose(self._knobs[name].size))
        return self[name]


def json_text(value: Any) -> bytes:
    """Only of what a log gives back unchanged, but for tuples."""
    try:
        text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
        if knobs.plain(value) == orjson.loads(text):
            return text
    except (TypeError, ValueError):
        pass
    raise TensetError(f"{value!r} cannot go in a log; use numbers, strings, None and lists of them")


def _checked(policy: str, policies: Sequence[str], candidate: Sequence[Any] = ()) -> str:
    if policy not in policies:
        raise TensetError(f"there is no policy {policy!r}; use {', '.join(policies)}")
    if len(candidate) and policy != "candidate":
        raise TensetError('has candidates; add policy="candidate"')
    if not all(hasattr(each, "__len__") for each in candidate):
        raise TensetError("needs a list of lists for its candidates")
    return policy


def _split_of(lengths: Sequence[int], extent: int, parts: int) -> tuple[int, ...]:
    if len(lengths) != parts:
        raise TensetError(f"has a candidate that is not {parts} lengths; set num_outputs")
    inner = [whole_number("a length", length) for length in lengths[1:]]
    if lengths[0] not in (-1, -(-extent // math.prod(inner))):
        raise TensetError(f"{list(lengths)} is no split of {extent}; start it with -1")
    return (-1, *inner)


def _count_of(loops: Sequence[Any]) -> int:
    if not isinstance(loops, list | tuple) or not 1 <= len(loops) <= _MAX_LOOPS:
        raise TensetError(f"needs a list of 1 to {_MAX_LOOPS} loops")
    return len(loops)

"""The options of one knob, with AutoTVM's policies. Those that can be vast are never listed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from tenset.errors import TensetError

_MAX_SPLITS = 1_000_000  # a filter has to see each one
SPLIT_POLICIES = ("factors", "power2", "verbose", "candidate")
ANNOTATE_POLICIES = ("try_unroll", "try_vec", "try_unroll_vec")


class Knob(ABC):
    kind: ClassVar[str]  # as a log names it
    size: int

    @abstractmethod
    def value(self, position: int) -> Any:
        """As a log holds it."""

    @abstractmethod
    def position(self, value: Any) -> int | None:
        """The inverse, for any value that a log may hold."""

    def numbers(self, position: int) -> list[float]:
        """What a cost model sees. Their count is the same for all positions."""
        return [position]


def plain(value: Any) -> Any:
    return [*map(plain, value)] if isinstance(value, list | tuple) else value


class Listed(Knob):
    kind = "ot"

    def __init__(self, values: Sequence[Any]) -> None:
        self._values, self.size = values, len(values)

    def value(self, position: int) -> Any:
        return self._values[position]

    def position(self, value: Any) -> int | None:
        if isinstance(self._values, range):
            return (
                self._values.index(value) if type(value) is int and value in self._values else None
            )
        return next(
            (at for at, each in enumerate(self._values) if plain(each) == plain(value)), None
        )


class Splits(Listed):
    """Each is the lengths of the loops, outermost first. The outermost takes what is left: -1."""

    kind = "sp"

    def position(self, value: Any) -> int | None:
        """Old logs have the outermost loop's true length."""
        return super().position([-1, *value[1:]]) if isinstance(value, list | tuple) else None

    def numbers(self, position: int) -> list[float]:
        return [math.log2(length) for length in self.value(position)[1:]]


def factors_of(extent: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(extent) + 1) if extent % each == 0]
    return sorted({*small, *(extent // each for each in small)})


def splits_of(
    extent: int, parts: int, policy: str, max_factor: float, no_tail: bool
) -> Iterator[tuple[int, ...]]:
    """ "factors" divide the extent; "power2" need not; "verbose" has both."""
    lengths = {*factors_of(extent)} if policy != "power2" else set()
    if policy != "factors":
        lengths |= {1 << power for power in range(extent.bit_length())}
    allowed = sorted(length for length in lengths if length <= max_factor)
    must_divide = no_tail or policy == "factors"

    def inner(count: int, product: int) -> Iterator[tuple[int, ...]]:
        if not count:
            yield ()
            return
        for length in allowed:
            if product * length <= extent and not (must_divide and extent % (product * length)):
                yield from ((*rest, length) for rest in inner(count - 1, product * length))

    for number, each in enumerate(inner(parts - 1, 1)):
        if number == _MAX_SPLITS:
            raise TensetError(f"has over {_MAX_SPLITS:,} options; use fewer loops, or max_factor")
        yield (-1, *each)


class Orders(Listed):
    """Each has the positions of some loops, in their new order."""

    kind = "re"


class AllOrders(Knob):
    kind = "re"

    def __init__(self, loops: int) -> None:
        self._loops, self.size = loops, math.factorial(loops)

    def value(self, position: int) -> tuple[int, ...]:
        left, order = list(range(self._loops)), []
        while left:
            at, position = divmod(position, math.factorial(len(left) - 1))
            order.append(left.pop(at))
        return tuple(order)

    def position(self, value: Any) -> int | None:
        left, position = list(range(self._loops)), 0
        if not _is_list_of(value, self._loops, lambda each: each in left) or len({*value}) < len(
            left
        ):
            return None
        for each in value:
            position += left.index(each) * math.factorial(len(left) - 1)
            left.remove(each)
        return position

    def numbers(self, position: int) -> list[float]:
        return [*map(self.value(position).index, range(self._loops))]


class Annotations(Knob):
    """Each has "none", "unroll" or "vec" for each loop. One loop at most is "vec"."""

    kind = "an"
    _NAMES = ("none", "unroll", "vec")

    def __init__(self, loops: int, policy: str) -> None:
        self._loops, self._base = loops, 1 if policy == "try_vec" else 2
        self._plain_count = self._base**loops
        self._count_per_vector = self._base ** (loops - 1) * (policy != "try_unroll")
        self.size = self._plain_count + loops * self._count_per_vector

    def value(self, position: int) -> tuple[str, ...]:
        vector = None
        if position >= self._plain_count:
            back, position = divmod(position - self._plain_count, self._count_per_vector)
            vector = self._loops - 1 - back  # the innermost comes first
        names = [
            self._NAMES[position >> at & 1] for at in range(self._loops - (vector is not None))
        ]
        if vector is not None:
            names.insert(vector, "vec")
        return tuple(names)

    def position(self, value: Any) -> int | None:
        if not _is_list_of(value, self._loops, lambda each: each in self._NAMES):
            return None
        others = [name for name in value if name != "vec"]
        position = sum((name == "unroll") << at for at, name in enumerate(others))
        if "vec" in value:
            back = self._loops - 1 - value.index("vec")
            position += self._plain_count + back * self._count_per_vector
        return position if position < self.size and self.value(position) == tuple(value) else None

    def numbers(self, position: int) -> list[float]:
        return [*map(self._NAMES.index, self.value(position))]


def _is_list_of(value: Any, count: int, is_element: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and len(value) == count and all(map(is_element, value))

"""What the built-in templates share: a register tile, with a reduction inside."""

from collections.abc import Mapping, Sequence
from typing import Any

from tenset.program.graph import Stage
from tenset.program.machine import Machine
from tenset.search.chain import Chain
from tenset.search.sketch import Option
from tenset.search.writer import Loop, Writer
from tenset.templates.knobs import Knob, Listed, Splits, factors_of, splits_of

MAX_ROWS, MAX_COLUMNS = 32, 128  # of a tile; no CPU has the registers for more
EITHER = Listed((False, True))


def split_knob(extent: int, parts: int, policy: str, innermost: int) -> Splits:
    options = splits_of(extent, parts, policy, extent, no_tail=False)
    return Splits([option for option in options if option[-1] <= innermost])


def place_knobs(chain: Chain) -> dict[str, Knob]:
    """Inlining comes first where it is free: it is what an old log's config then gets."""
    return {
        f"place_{name}": Listed(
            sorted(set(places), key=lambda place: (-places.count(place), place))
        )
        for name, places in chain.places.items()
    }


def places_in(chain: Chain, values: Mapping[str, Any]) -> dict[str, str]:
    return {name: values.get(f"place_{name}", "root") for name in chain.places}


def largest_factor(extent: int, limit: int) -> int:
    return max(factor for factor in factors_of(extent) if factor <= max(limit, 1))


def tensor_argument(stage: Stage, shape: Sequence[int]) -> list[Any]:
    return ["TENSOR", list(shape), stage.dtype]


def finish(
    chain: Chain,
    writer: Writer,
    places: Mapping[str, str],
    machine: Machine,
    inner: str,
    levels: tuple[list[Loop], list[Loop], list[Loop]],
) -> None:
    """`levels` are the output's loops over blocks, over a block's tiles, and inside a tile."""
    head, (blocks, tiles, tile) = chain.graph.output.name, levels
    writer.reorder(head, [*blocks, *tiles, *tile])
    block = writer.fuse(head, blocks)
    writer.parallel(head, block)
    writer.unroll(head, *tile[:-1])
    writer.vectorize(head, tile[-1])
    writer.compute_at(inner, head, tiles[-1])
    chain.close(writer, places, {head: (block, tiles[0])}, machine, _first)


def _first(name: str, options: Sequence[Option]) -> Option:
    return options[0]

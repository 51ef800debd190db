"""The ports of an open network as its library shows them: each open dimension is a name."""

from tenset.frontend.network import Network
from tenset.program.size import Symbol, atom_of, bounds, is_open, symbols_of
from tenset.runtime.manifest import Ranges
from tenset.runtime.ports import Port

_LONGEST_TEXT = 60


def _with_accepted(network: Network) -> list[tuple[Port, list[tuple[int, int]]]]:
    """Each input, with each of its dimensions as it is declared and as the guards accept it."""
    pairs = zip(network.inputs, network.accepted or network.inputs, strict=True)
    return [(port, list(zip(port.shape, other.shape, strict=True))) for port, other in pairs]


def shown_inputs(network: Network) -> tuple[Port, ...]:
    """Dimensions that must be equal have one name."""

    def shown(own: int, accepted: int) -> int | str:
        if not is_open(accepted):
            return int(accepted)
        return str(accepted if isinstance(atom_of(accepted), Symbol) else own)

    return tuple(
        port._replace(shape=tuple(shown(*pair) for pair in pairs))
        for port, pairs in _with_accepted(network)
    )


def input_ranges(network: Network) -> Ranges:
    def narrowest(*sizes: int) -> tuple[int, int]:
        lows, highs = zip(*map(bounds, sizes), strict=True)
        return max(lows), min(highs)

    return {
        port.name: tuple(narrowest(*pair) for pair in pairs)
        for port, pairs in _with_accepted(network)
    }


def shown_outputs(network: Network) -> tuple[Port, ...]:
    given = {each.number for port in network.inputs for each in symbols_of(*port.shape)}

    def shown(port: Port, axis: int) -> int | str:
        size, labels = port.shape[axis], network.output_labels.get(port.name, ())
        if not is_open(size):
            return int(size)
        if len(labels) == len(port.shape) and labels[axis] not in ("", "?"):
            return labels[axis]
        is_telling = all(each.number in given for each in symbols_of(size))
        return (
            str(size) if is_telling and len(str(size)) <= _LONGEST_TEXT else f"{port.name}[{axis}]"
        )

    return tuple(
        port._replace(shape=tuple(shown(port, axis) for axis in range(len(port.shape))))
        for port in network.outputs
    )

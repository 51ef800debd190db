"""What each open axis seems to be, from its label, its input's rank and type, and its use.

These are guesses. A wrong one costs speed at the sizes that matter, and never a result.
"""

import re
from collections.abc import Collection, Mapping
from enum import Enum, auto

from tenset.measure.open_axes import Axis, OpenAxes, Sizes
from tenset.program.dtype import DType
from tenset.program.size import is_open
from tenset.runtime.ports import Port


class Role(Enum):
    BATCH = auto()
    LENGTH = auto()  # of text, of audio, or of anything else
    SIDE = auto()  # of an image
    PAST = auto()  # of a decoder's cache
    NEW = auto()  # the tokens that a decoder adds to its past


# The main sample and the other one. A length counts rows, after any strides.
_USUAL = {Role.BATCH: (1, 1), Role.LENGTH: (128, 16), Role.SIDE: (640, 256)}
_OF_DECODERS = {**_USUAL, Role.LENGTH: (128, 128), Role.PAST: (64, 8), Role.NEW: (1, 48)}
_AUDIO_STRIDE, _CHUNK_ROWS = 32, (1, 8)  # a stream of raw audio comes in short chunks


def roles_of(
    axes: OpenAxes, growing: Collection[int] = (), added: Collection[int] = ()
) -> dict[int, Role]:
    """By leader. `growing` and `added` are the leaders that are known to be PAST and NEW."""
    roles = {n: Role.PAST if n in growing else _role_of(axes.group_of(n)) for n in axes.leaders}
    if Role.PAST in roles.values():
        lengths = [number for number, role in roles.items() if role is Role.LENGTH]
        new = [number for number in lengths if number in added] or [
            number for number in lengths if "enc" not in axes.axes[number].symbol.label.lower()
        ]
        roles |= dict.fromkeys(new, Role.NEW)
    return roles


def is_state(port: Port) -> bool:
    """Whether it seems to carry a recurrent network's state from one call to the next."""
    name = port.name.lower()
    return bool(re.search("state|cache|^[hc][_0-9n]*$", name)) and "encoder" not in name


def usual_sizes(
    roles: Mapping[int, Role], strides: Mapping[int, int], is_stream: bool
) -> list[Sizes]:
    """The main ones first. `strides` say how many of an axis's elements make one row."""
    table = _OF_DECODERS if Role.PAST in roles.values() else _USUAL

    def size(number: int, which: int) -> int:
        stride = strides.get(number, 1)
        is_chunk = is_stream and stride >= _AUDIO_STRIDE
        return (_CHUNK_ROWS if is_chunk else table[roles[number]])[which] * stride

    return [{number: size(number, which) for number in roles} for which in (0, 1)]


def _role_of(group: list[Axis]) -> Role:
    # An axis without a label is called after its input, which says nothing of the axis.
    labels = " ".join(x.symbol.label for x in group if not x.symbol.label.endswith("]")).lower()
    if "batch" in labels:
        return Role.BATCH
    if "past" in labels and "enc" not in labels:
        return Role.PAST
    if re.search("seq|len|time|frame|step|token|sample", labels):
        return Role.LENGTH
    if any(map(_is_side, group)):
        return Role.SIDE
    is_first = any(axis.position == 0 and len(axis.port.shape) > 1 for axis in group)
    return Role.BATCH if is_first else Role.LENGTH


def _is_side(axis: Axis) -> bool:
    shape, dtype = axis.port.shape, DType(axis.port.dtype)
    if re.search("height|width", axis.symbol.label.lower()):
        return True
    is_image = len(shape) > 3 or (len(shape) == 3 and 3 in (shape[0], shape[2]))
    sides = [at for at, size in enumerate(shape) if is_open(size) and (at or len(shape) == 3)]
    return is_image and (dtype.is_float or dtype.bits == 8) and axis.position in sides[-3:]

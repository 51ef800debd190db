"""The keys from which random operators make their numbers. driver/actions.c is its twin."""

_MASK = 2**64 - 1


def _mixed(value: int) -> int:
    """SplitMix64's step."""
    value = value + 0x9E3779B97F4A7C15 & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def key_of(seed: int, run: int, draw: int) -> int:
    """31 bits, for one draw of one run; both count from 0. The seed is the operator's own, or else
    the library's."""
    return _mixed(_mixed(_mixed(seed) + run) + draw) >> 33

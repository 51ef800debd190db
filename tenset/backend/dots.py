"""The instructions for the dot products of program/dots.py. To add one, add a row to `_ROWS`."""

from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from tvm import tirx

from tenset.backend.vector_math import Keep, convert, like
from tenset.program.dots import DOTS, EACH_BYTE, GROUP, Dot
from tenset.program.dtype import INT8

Pairs = Sequence[tuple[Any, Any]]  # of vectors of words
_NIBBLE_PAIRS = 8  # whose 16-bit sums can be added without overflow
_SUFFIXES = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_WIDENINGS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def _lanes(words: Any) -> int:
    return int(words.ty.dtype.lanes)


def _bytes(words: Any) -> Any:
    return tirx.reinterpret(f"int8x{GROUP * _lanes(words)}", words)


def _accumulated(intrinsic: str, keep: Keep, total: Any, pairs: Pairs) -> Any:
    name = intrinsic.format(bits=32 * _lanes(total))
    for a, b in pairs:
        total = keep(tirx.call_llvm_pure_intrin(total.ty, name, total, _bytes(a), _bytes(b)))
    return total


def _pair_sums(unsigned: Any, signed: Any) -> Any:
    """vpmaddubsw."""
    lanes = _lanes(unsigned) // GROUP
    name = f"llvm.x86.{_SUFFIXES[lanes]}"
    return tirx.call_llvm_pure_intrin(f"int16x{2 * lanes}", name, unsigned, signed)


def _widened(total: Any, sums: Any) -> Any:
    """vpmaddwd, by ones."""
    name = f"llvm.x86.{_WIDENINGS[_lanes(total)]}"
    return total + tirx.call_llvm_pure_intrin(total.ty, name, sums, like(sums, 1))


def _short(keep: Keep, total: Any, pairs: Pairs) -> Any:
    return reduce(_widened, (_pair_sums(_bytes(a), _bytes(b)) for a, b in pairs), total)


def _folded(keep: Keep, total: Any, pairs: Pairs) -> Any:
    for a, b in pairs:
        weights = _bytes(b := keep(b))
        sizes = tirx.call_llvm_pure_intrin(weights.ty, "llvm.abs", weights, tirx.const(False))
        # Of each byte, 0x7F where the weight is negative and else 0x80.
        signs = tirx.Select(weights < like(weights, 0), like(weights, 127), like(weights, -128))
        flipped = a ^ tirx.reinterpret(b.ty, signs)
        total = _widened(total, _pair_sums(sizes, _bytes(flipped)))
    return total


def _nibbles(keep: Keep, total: Any, pairs: Pairs) -> Any:
    sums = [_pair_sums(_bytes(a & like(a, 0x0F * EACH_BYTE)), _bytes(b)) for a, b in pairs]
    for first in range(0, len(sums), _NIBBLE_PAIRS):
        total = _widened(total, reduce(tirx.Add, sums[first : first + _NIBBLE_PAIRS]))
    return total


def _byte_by_byte(dot: Dot, keep: Keep, total: Any, pairs: Pairs) -> Any:
    def byte(words: Any, number: int, is_signed: bool) -> Any:
        top = words << like(words, 8 * (GROUP - 1 - number))
        return convert(convert(top, "int32" if is_signed else "uint32") >> 24, "int32")

    for a, b in ((keep(a), keep(b)) for a, b in pairs):
        for number in range(GROUP):
            x, w = byte(a, number, dot.first == INT8), byte(b, number, dot.second == INT8)
            x = x if dot.first_mask == 0xFF else x & like(x, dot.first_mask)
            total += (x - like(x, 128) - (w >> 31) if dot.is_folded else x) * w
    return total


class _Row(NamedTuple):
    operation: str
    feature: str  # LLVM's name of the instruction set
    lanes: tuple[int, ...]
    emit: Callable[[Keep, Any, Pairs], Any]  # the total, with the pairs' dot products added


_VPDPBUSD = partial(_accumulated, "llvm.x86.avx512.vpdpbusd.{bits}")
_ROWS = (
    _Row("dot_us", "avx512vnni", (4, 8, 16), _VPDPBUSD),
    _Row("dot_us", "avxvnni", (4, 8), _VPDPBUSD),
    _Row("dot_ss", "dotprod", (2, 4), partial(_accumulated, "llvm.aarch64.neon.sdot")),
    _Row("dot_uu", "dotprod", (2, 4), partial(_accumulated, "llvm.aarch64.neon.udot")),
    *(
        _Row(operation, feature, (lanes,), emit)
        for operation, emit in (
            ("dot_short", _short),
            ("dot_folded", _folded),
            ("dot_nibbles", _nibbles),
        )
        for feature, lanes in (("avx512bw", 16), ("avx2", 8), ("ssse3", 4))
    ),
)
FEATURES = tuple(dict.fromkeys(row.feature for row in _ROWS))  # the best first


def dots_with(features: Collection[str]) -> frozenset[str]:
    """The operations that those instruction sets have instructions for."""
    return frozenset(row.operation for row in _ROWS if row.feature in features)


def added_dots(name: str, features: Collection[str], keep: Keep, total: Any, pairs: Pairs) -> Any:
    lanes, rows = _lanes(total), [x for x in _ROWS if x.operation == name and x.feature in features]
    fitting = [(width, row) for row in rows for width in row.lanes if width >= lanes]
    if not fitting:
        return _byte_by_byte(DOTS[name], keep, total, pairs)
    width, row = min(fitting, key=lambda each: each[0])
    if width == lanes:
        return row.emit(keep, total, pairs)

    def filled(x: Any) -> Any:
        if lanes == 1:
            return tirx.Broadcast(x, width)
        return tirx.Shuffle([keep(x)] * (width // lanes), [*range(width)])

    wide = row.emit(keep, filled(total), [(filled(a), filled(b)) for a, b in pairs])
    return tirx.Shuffle([keep(wide)], [*range(lanes)])

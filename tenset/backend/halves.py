"""float16 and bfloat16 to and from float32. A half is its 16 bits, as a uint16.

TVM's code generator crashes on vectors of bfloat16. Where a CPU cannot convert float16, LLVM would
call a function for each lane. So both are integer arithmetic here, which rounds to even.
"""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tenset.backend.vector_math import Keep, convert, like, reinterpret

Conversion = Callable[[Keep, Any], Any]
_SIGN = 1 << 31


def _rounded_shift(bits: Any, count: int) -> Any:
    """Adding just under a half rounds a tie down, and the lowest kept bit then rounds it up."""
    shift = like(bits, count)
    return (bits + like(bits, (1 << count - 1) - 1) + ((bits >> shift) & like(bits, 1))) >> shift


def _from_bfloat16(keep: Keep, half: Any) -> Any:
    """It is the upper half of a float32."""
    bits = convert(half, "uint32")
    return reinterpret(bits << like(bits, 16), "float32")


def _to_bfloat16(keep: Keep, value: Any) -> Any:
    x = keep(value)
    is_number, bits = tirx.EQ(x, x), reinterpret(x, "uint32")
    quiet_nan = (bits >> like(bits, 16)) | like(bits, 0x40)
    return convert(tirx.Select(is_number, _rounded_shift(bits, 16), quiet_nan), "uint16")


def _from_float16(keep: Keep, half: Any) -> Any:
    """The exponent's 5 bits go to the low end of float32's 8, with ones above them, so that
    infinity and NaN are right. The product puts numbers right: 0x3C00 is 2**112, and then 1.

    A subnormal f * 2**-14 comes out as (1 + f) * 2**-15, and twice that less 2**-14 is its value.
    No step meets a subnormal float32, which is slow on Intel's CPUs.
    """
    bits = keep(convert(convert(half, "int16"), "int32") << like(half, 13, "int32"))
    raised = reinterpret((bits & like(bits, 0x0FFFE000)) | like(bits, 0x70000000), "float32")
    normal = keep(raised * like(raised, 2.0**-112))
    size = tirx.Min(normal + normal - like(normal, 2.0**-14), normal)
    return reinterpret(reinterpret(size, "int32") | (bits & like(bits, -_SIGN)), "float32")


def _to_float16(keep: Keep, value: Any) -> Any:
    """Adding 0.5 to a subnormal rounds it to a multiple of 2**-24, which the low bits count."""
    x = keep(value)
    size, bits = keep(tirx.Min(like(x, 65536), tirx.abs(x))), reinterpret(x, "uint32")
    subnormal = reinterpret(size + like(x, 0.5), "uint32") & like(bits, 0x7FF)
    normal = _rounded_shift(reinterpret(size, "uint32"), 13)
    normal = tirx.Max(normal, like(bits, 112 << 10)) - like(bits, 112 << 10)
    number = tirx.Select(tirx.LT(size, like(x, 2.0**-14)), subnormal, normal)
    unsigned = tirx.Select(tirx.EQ(x, x), number, like(bits, 0x7E00))
    return convert(unsigned | ((bits & like(bits, _SIGN)) >> like(bits, 16)), "uint16")


def conversions(has_float16: bool) -> dict[str, tuple[Conversion, Conversion]]:
    """From each half type, and to it. `has_float16` is whether the CPU converts that itself."""
    native = (
        lambda keep, half: convert(reinterpret(half, "float16"), "float32"),
        lambda keep, x: reinterpret(convert(x, "float16"), "uint16"),
    )
    return {
        "float16": native if has_float16 else (_from_float16, _to_float16),
        "bfloat16": (_from_bfloat16, _to_bfloat16),
    }

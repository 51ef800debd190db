"""Random operators. Each number is a hash of its position and of a key that the run draws, so it
depends on no other, nor on the schedule or the threads."""

import math
from collections.abc import Callable

import numpy as np

from tenset.frontend.facts import require, require_at_least
from tenset.frontend.ports import dtype_name
from tenset.frontend.tensor import Shape, Tensor, of_size
from tenset.frontend.translate.elementwise import (
    absolute,
    add,
    convert,
    div,
    exp,
    less,
    minimum,
    mul,
    select,
    sub,
)
from tenset.frontend.translate.indices import out_of_range
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import BOOL, FLOAT32, FLOAT64, INT32, DType
from tenset.program.expression import Expression, all_of, apply, cast
from tenset.program.index import Index, flatten

_UINT32 = DType("uint32")
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples lie far apart
# The shifts and multipliers of Chris Wellons's `triple32`. Its last shift only mends low bits.
_ROUNDS = ((17, 0xED5AD4BB), (11, 0xAC4C1B51), (15, 0x31848BAB))
_BITS = 24  # that are kept of each hash


def _hashed(position: Index, key: int, stream: int) -> Expression:
    """The key enters twice, or two keys would give the same numbers in other places."""
    salt = of_size(key, _UINT32)
    x = add(cast(position, _UINT32), mul(salt, _GOLDEN))
    for number, (shift, factor) in enumerate(_ROUNDS):
        x = mul(apply("bit_xor", x, apply("shift_right", x, shift)), factor)
        if not number:
            x = add(x, add(salt, (stream + 1) * _GOLDEN % 2**32))
    return cast(apply("shift_right", x, 32 - _BITS), INT32)


def _drawn(site: Site, shape: Shape, dtype: DType, function: Callable[..., Expression]) -> Tensor:
    """`function` takes `uniform`, and `uniform(n)` is an element's n-th number in [0, 1)."""
    if (seed := site.attribute("seed", None)) is not None:
        seed = int(np.float32(seed).view(np.uint32)) if isinstance(seed, float) else seed % 2**32
    key = site.builder.draw(seed)

    def element(*at: Index) -> Expression:
        def part(stream: int) -> Expression:
            return mul(cast(_hashed(flatten(at, shape), key, stream), dtype), 2.0**-_BITS)

        def uniform(number: int) -> Expression:
            coarse = part(2 * number)
            if dtype == FLOAT32:
                return coarse
            return add(coarse, mul(part(2 * number + 1), 2.0**-_BITS))

        return function(uniform)

    return site.builder.compute("random", shape, element)


def _result_type(site: Site, default: str) -> DType:
    return DType(dtype_name(code) if (code := site.attribute("dtype", 0)) else default)


def _shape_and_type(site: Site) -> tuple[Shape, DType]:
    like = site.optional(0)
    dtype = _result_type(site, like.declared if like else FLOAT32)
    require(dtype.is_float, f"its type is {dtype}")
    return like.shape if like else tuple(site.attribute("shape")), dtype


def _uniform(site: Site) -> Tensor:
    shape, dtype = _shape_and_type(site)
    low, high = float(site.attribute("low", 0)), float(site.attribute("high", 1))
    highest = float(np.nextafter(high, low, dtype=dtype.arithmetic.storage))

    def scaled(uniform: Callable[[int], Expression]) -> Expression:
        value = add(mul(uniform(0), high - low), low)
        return minimum(value, highest) if low < high else value  # the sum may round up

    return convert(site.builder, _drawn(site, shape, dtype.arithmetic, scaled), dtype)


def _normal(site: Site) -> Tensor:
    shape, dtype = _shape_and_type(site)
    mean, scale = float(site.attribute("mean", 0)), float(site.attribute("scale", 1))

    def box_muller(uniform: Callable[[int], Expression]) -> Expression:
        radius = apply("sqrt", mul(apply("log1p", mul(uniform(0), -1)), -2))
        return add(mul(mul(radius, apply("cos", mul(uniform(1), math.pi))), scale), mean)

    return convert(site.builder, _drawn(site, shape, dtype.arithmetic, box_muller), dtype)


def _fractions(site: Site, shape: Shape, dtype: DType) -> Tensor:
    return _drawn(site, shape, dtype, lambda uniform: uniform(0))


def _bernoulli(site: Site) -> Tensor:
    x = site[0]
    ones = site.builder.map("bernoulli", less, _fractions(site, x.shape, x.dtype), x)
    return convert(site.builder, ones, _result_type(site, x.declared))


def _multinomial(site: Site) -> Tensor:
    """A class whose logit is not finite is never drawn, as in ONNX Runtime."""
    builder, x, samples = site.builder, site[0], site.attribute("sample_size", 1)
    require(x.rank == 2, f"its input is {list(x.shape)}")
    (batch, classes), dtype = x.shape, _result_type(site, INT32)
    require_at_least(classes, 1, "it has no classes")
    logits = builder.map(
        "finite", lambda v: select(less(absolute(v), math.inf), cast(v, FLOAT64), -math.inf), x
    )
    largest = builder.reduce("max", logits, [1], "max")
    weights = builder.map("weight", lambda v, top: exp(sub(v, top)), logits, largest)
    totals = builder.routine("running_sum", weights, 1, classes)
    fractions = _fractions(site, (batch, samples), FLOAT64)
    marks = builder.map("mark", mul, fractions, totals.part(1, classes - 1, 1))
    passed = builder.compute(
        "multinomial",
        (batch, samples),
        lambda b, s, c: cast(apply("le", totals(b, c), marks(b, s)), INT32),
        over=(classes,),
        kind="row",
    )
    return convert(builder, passed, dtype)


def _dropout(site: Site) -> list[Tensor]:
    builder, x, training = site.builder, site[0], site.optional(2)
    ratio = (site.optional(1) or builder.constant(0.5, FLOAT32)).reshape(())
    if not training or any(t.is_constant and not t.value.any() for t in (training, ratio)):
        return [x, builder.constant(1, BOOL if site.opset >= 10 else x.dtype).broadcast(x.shape)]
    error = out_of_range(builder, ratio, "at least 0 and below 1", "a ratio")
    ratio = builder.map(
        "ratio", lambda on, r: select(on, cast(r, x.dtype), 0), training.reshape(()), ratio
    )
    outside = builder.map(
        "outside", lambda r: apply("not", all_of(apply("le", 0, r), less(r, 1))), ratio
    )
    builder.require_zero(outside, error)
    kept = builder.map(
        "kept", lambda r, u: apply("le", r, u), ratio, _fractions(site, x.shape, x.dtype)
    )
    return [
        builder.map(
            "dropout", lambda v, k, r: div(mul(v, cast(k, x.dtype)), sub(1, r)), x, kept, ratio
        ),
        kept,
    ]


TRANSLATORS: dict[str, Translator] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
}

"""Arithmetic, logic, casts and activations."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tenset.frontend.builder import Builder, Element
from tenset.frontend.ports import dtype_name
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, Kind
from tenset.program.expression import Constant, Expression, Operand, apply, bitcast, cast, widened
from tenset.program.operations import MATH

add, sub, mul, div = (partial(apply, name) for name in ("add", "sub", "mul", "div"))
maximum, minimum, less, select = (partial(apply, name) for name in ("max", "min", "lt", "select"))
exp, tanh = partial(apply, "exp"), partial(apply, "tanh")


def clamp(x: Operand, low: Operand, high: Operand) -> Expression:
    return minimum(maximum(x, low), high)


def _is_per_channel(x: Tensor, *factors: Tensor) -> bool:
    """Whether they are constants along the channels of the convolution or matmul that made `x`."""
    if not x.linear or not x.linear.weight.is_constant:
        return False
    channels = put((1,) * x.rank, x.linear.output_axis, x.shape[x.linear.output_axis])
    return all(t.is_constant and (1,) * (x.rank - t.rank) + t.shape == channels for t in factors)


def scale_and_shift(
    builder: Builder, x: Tensor, scale: Tensor | None, shift: Tensor | None
) -> Tensor:
    """x * scale + shift, rounded twice. A shift alone may be the bias that `x` lacks."""
    if x.linear and not (x.linear.bias or scale) and shift and _is_per_channel(x, shift):
        return x.linear.build(x.linear.weight, shift.along(0, 1))
    x = builder.map("multiply", mul, x, scale) if scale else x
    return builder.map("add", add, x, shift) if shift else x


def folded_scale_and_shift(builder: Builder, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """The same, in the weights and bias that made `x` where possible. That rounds differently."""
    linear = x.linear
    if not (
        linear
        and (not linear.bias or linear.bias.is_constant)
        and not linear.weight.is_half  # which would have to be rounded again
        and _is_per_channel(x, scale, shift)
        and np.isfinite(scale.value).all()
    ):
        return scale_and_shift(builder, x, scale, shift)
    factors = scale.along(linear.weight_axis, linear.weight.rank)
    bias = shift.along(0, 1)
    if linear.bias:
        bias = builder.map("add", lambda b, s, t: b * s + t, linear.bias, scale.along(0, 1), bias)
    return linear.build(builder.map("scale", mul, linear.weight, factors), bias)


def _mapping(function: Element) -> Translator:
    return lambda site: site.builder.map(site.node.op_type.lower(), function, *site.tensors)


def _activation(function: Element, **defaults: float | str) -> Translator:
    def translate(site: Site) -> Tensor:
        settings = {name: site.attribute(name, default) for name, default in defaults.items()}
        return site.builder.map(site.node.op_type.lower(), partial(function, **settings), site[0])

    return translate


def _variadic(function: Element) -> Callable[[Site], Tensor]:
    return lambda site: reduce(
        partial(site.builder.map, site.node.op_type.lower(), function), site.tensors
    )


def _add(site: Site) -> Tensor:
    x, other = sorted((site[0], site[1]), key=lambda tensor: tensor.is_constant)
    return scale_and_shift(site.builder, x, None, other)


def _mul(site: Site) -> Tensor:
    x, other = sorted((site[0], site[1]), key=lambda tensor: tensor.is_constant)
    return site.builder.map("multiply", mul, x, other)


def _divide_integers(name: str, a: Expression, b: Expression) -> Expression:
    """Division by 0 gives 0. The CPU would trap on it, and on the lowest integer over -1."""
    if isinstance(b, Constant) and b.value not in (0, -1):
        return apply(name, a, b)
    traps = apply("eq", b, 0)
    if a.dtype.kind is Kind.SIGNED:
        traps = apply("or", traps, apply("eq", b, -1))
    return select(traps, mul(a, b) if name == "div" else 0, apply(name, a, select(traps, 1, b)))


def _div(site: Site) -> Tensor:
    function = div if site[0].dtype.is_float else partial(_divide_integers, "div")
    return site.builder.map("divide", function, site[0], site[1])


def _float_remainder(name: str, a: Expression, b: Expression) -> Expression:
    rest = apply("mod", a, b)
    if name == "mod":
        return rest
    return select(
        less(b, 0),
        select(less(0, rest), add(rest, b), mul(absolute(rest), -1)),
        select(less(rest, 0), add(rest, b), absolute(rest)),
    )


def _mod(site: Site) -> Tensor:
    name = "mod" if site.attribute("fmod", 0) else "floormod"
    function = _divide_integers if site[0].dtype.is_integer else _float_remainder
    return site.builder.map("mod", partial(function, name), site[0], site[1])


def _root(x: Expression) -> Expression:
    """x ** 0.5, which differs from the square root at -0 and at minus infinity."""
    return select(less(x, -x.dtype.largest), math.inf, apply("sqrt", add(x, 0)))


def _power(x: Expression, exponent: Expression) -> Expression:
    """An integer on either side takes float64, as in ONNX Runtime. That is exact up to 2**53."""
    if isinstance(exponent, Constant):
        if exponent.value in (1, 2, 3, 4):
            return reduce(mul, [x] * int(exponent.value))
        if x.dtype.is_float and exponent.value in (0.5, -0.5, -1):
            root = x if exponent.value == -1 else _root(x)
            return root if exponent.value > 0 else div(1, root)
    dtype = FLOAT32 if x.dtype == exponent.dtype == FLOAT32 else FLOAT64
    return cast(apply("pow", cast(x, dtype), cast(exponent, dtype)), x.dtype)


def _equal(a: Expression, b: Expression) -> Expression:
    dtype = INT32 if a.dtype == BOOL else a.dtype  # TVM cannot compile a comparison of bools
    return apply("eq", cast(a, dtype), cast(b, dtype))


def convert(builder: Builder, x: Tensor, dtype: DType) -> Tensor:
    """A cast to a half rounds, though its result is held in float32 like any other half."""

    def element(value: Expression) -> Expression:
        return apply("ne", value, 0) if dtype == BOOL else widened(cast(value, dtype))

    result = x if dtype in (x.dtype, x.declared) else builder.map("cast", element, x)
    return replace(result, declared=dtype)


def _bit_cast(site: Site) -> Tensor:
    source, dtype = DType(site[0].declared), DType(dtype_name(site.attribute("to")))
    result = site.builder.map("bits", lambda x: widened(bitcast(cast(x, source), dtype)), site[0])
    return replace(result, declared=dtype)


def _bit_shift(site: Site) -> Tensor:
    if (direction := site.attribute("direction")) not in ("LEFT", "RIGHT"):
        raise ValueError(f"its direction is {direction}")
    return site.builder.map("shift", partial(apply, f"shift_{direction.lower()}"), *site.tensors)


def _clip(site: Site) -> Tensor:
    """A float's missing bound is the largest finite number."""
    x = site[0]
    for number, name, function, sign in ((1, "min", maximum, -1), (2, "max", minimum, 1)):
        limit = site.attribute(name, None)
        if limit is None and x.dtype.is_float:
            limit = sign * DType(site[0].declared).largest
        if bound := site.optional(number):
            x = site.builder.map("clip", _clipping(function), x, bound.reshape(()))
        elif limit is not None:
            x = site.builder.map("clip", function, x, site.builder.constant(limit, x.dtype))
    return x


def _clipping(function: Element) -> Element:
    """A zero keeps its sign, which the second operand's does."""
    return lambda x, bound: (
        function(x, bound) if isinstance(bound, Constant) else function(bound, x)
    )


def _gelu(x: Expression, approximate: str) -> Expression:
    """Neither form adds 1 to nearly -1, which would lose all of the lower tail."""
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        cubic = mul(x, add(mul(mul(x, x), 0.044715), 1))
        return mul(x, apply("sigmoid", mul(cubic, math.sqrt(8 / math.pi))))
    return mul(x, apply("normal_cdf", x))


def _erf(x: Expression) -> Expression:
    """Before opset 13 it takes integers too."""
    return cast(apply("erf", x if x.dtype.is_float else cast(x, FLOAT64)), x.dtype)


def _softplus(x: Expression) -> Expression:
    return add(maximum(x, 0), apply("log1p", exp(mul(apply("abs", x), -1))))


def _elu(x: Expression, alpha: float) -> Expression:
    return select(less(x, 0), mul(apply("expm1", x), alpha), x)


def _celu(x: Expression, alpha: float) -> Expression:
    return select(less(x, 0), mul(apply("expm1", div(x, alpha)), alpha), x)


def _sign(x: Expression) -> Expression:
    """The absolute value is 0 for either zero, and NaN for a NaN."""
    if x.dtype.is_float:
        return select(less(0, x), 1, select(less(x, 0), -1, absolute(x)))
    return sub(cast(less(0, x), x.dtype), cast(less(x, 0), x.dtype))


def _shrink(x: Expression, bias: float, lambd: float) -> Expression:
    """Its settings are floats, so an integer's own type will not do for all of them."""
    if x.dtype.is_integer and (x.dtype not in (INT32, INT64) or bias % 1):
        return cast(_shrink(cast(x, FLOAT64), bias, lambd), x.dtype)
    return select(less(x, -lambd), add(x, bias), select(less(lambd, x), sub(x, bias), 0))


def _is_infinite(x: Expression, detect_negative: int, detect_positive: int) -> Expression:
    return apply(
        "or",
        apply("and", Constant(detect_negative, BOOL), less(x, -x.dtype.largest)),
        apply("and", Constant(detect_positive, BOOL), less(x.dtype.largest, x)),
    )


def absolute(x: Expression) -> Expression:
    if x.dtype.kind is Kind.SIGNED:
        return maximum(x, sub(0, x))
    return apply("abs", x) if x.dtype.is_float else x


TRANSLATORS: dict[str, Translator] = {
    **{name.capitalize(): _mapping(partial(apply, name)) for name in MATH if name != "normal_cdf"},
    **{name: _mapping(partial(apply, name.lower())) for name in ("Sub", "And", "Or", "Not")},
    **{
        f"Bitwise{name}": _mapping(partial(apply, f"bit_{name.lower()}"))
        for name in ("And", "Or", "Xor", "Not")
    },
    "Abs": _mapping(absolute),
    "Add": _add,
    "BitCast": _bit_cast,
    "BitShift": _bit_shift,
    "Cast": lambda site: convert(site.builder, site[0], DType(dtype_name(site.attribute("to")))),
    "CastLike": lambda site: (
        site.builder.constant(site[0].value, site[1].declared)
        if site[0].is_constant
        else convert(site.builder, site[0], DType(site[1].declared))
    ),
    "Ceil": _mapping(lambda x: mul(apply("floor", x * -1), -1)),
    "Celu": _activation(_celu, alpha=1.0),
    "Clip": _clip,
    "Div": _div,
    "Elu": _activation(_elu, alpha=1.0),
    "Equal": _mapping(_equal),
    "Erf": _mapping(_erf),
    "Gelu": _activation(_gelu, approximate="none"),
    "Greater": _mapping(lambda a, b: less(b, a)),
    "GreaterOrEqual": _mapping(lambda a, b: apply("le", b, a)),
    "HardSigmoid": _activation(
        lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), alpha=0.2, beta=0.5
    ),
    "HardSwish": _mapping(lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1)),
    "Identity": lambda site: [value for value in site.inputs if value is not None],
    "IsInf": _activation(_is_infinite, detect_negative=1, detect_positive=1),
    "IsNaN": _mapping(lambda x: apply("not", apply("eq", x, x))),
    "LeakyRelu": _activation(lambda x, alpha: select(less(x, 0), x * alpha, x), alpha=0.01),
    "Less": _mapping(less),
    "LessOrEqual": _mapping(partial(apply, "le")),
    "Max": _variadic(maximum),
    "Mean": lambda site: site.builder.map(
        "mean", lambda x: x / len(site.inputs), _variadic(add)(site)
    ),
    "Min": _variadic(minimum),
    "Mish": _mapping(lambda x: x * tanh(_softplus(x))),
    "Mod": _mod,
    "Mul": _mul,
    "Neg": _mapping(lambda x: x * -1),
    "Pow": lambda site: site.builder.map("power", _power, site[0], site[1]),
    "PRelu": _mapping(lambda x, slope: select(less(x, 0), x * slope, x)),
    "Reciprocal": _mapping(partial(div, 1)),
    "Relu": _mapping(lambda x: maximum(x, 0)),
    "Selu": _activation(
        lambda x, alpha, gamma: mul(_elu(x, alpha), gamma),
        alpha=1.6732632423543772,
        gamma=1.0507009873554805,
    ),
    "Shrink": _activation(_shrink, bias=0.0, lambd=0.5),
    "Sign": _mapping(_sign),
    "Softplus": _mapping(_softplus),
    "Softsign": _mapping(lambda x: x / add(absolute(x), 1)),
    "Sum": _variadic(add),
    "ThresholdedRelu": _activation(lambda x, alpha: select(less(alpha, x), x, 0), alpha=1.0),
    "Where": lambda site: site.builder.map("where", select, site[0], site[1], site[2]),
    "Xor": _mapping(lambda a, b: apply("not", _equal(a, b))),
}

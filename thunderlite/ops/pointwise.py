"""Lowerings of arithmetic, comparisons and other pointwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlite.ops import dtypes, prims
from thunderlite.ops.builder import PRIMS, Builder, Value, require
from thunderlite.ops.lowering import Rule, lowers


def operand(b: Builder, x: Any, dtype: torch.dtype, *, rounded: bool = True) -> Value:
    """`x` promoted to `dtype`, in the dtype that arithmetic on those uses.

    Some operators round a number to `dtype` first, and others take it as it is.
    """
    wide = torch.uint8 if dtype == torch.bool else dtypes.computed_in(dtype)
    if isinstance(x, Value):
        return x.to(dtype).to(wide)
    require(dtypes.fits(x, dtype if rounded else wide))
    # What eager makes of a NaN constant, as in `clamp(min=nan)`, varies with the kernel.
    require(not (rounded and type(x) is float and math.isnan(x)))
    return b.full((), x, dtype if rounded or dtype == torch.bool else wide).to(wide)


def pointwise(
    *names: str, accepts: Sequence[torch.dtype] = dtypes.FLOATS, rounded: bool = False
) -> Callable[[Rule], Rule]:
    """Register a formula over operands that are all promoted to the dtype of the result."""

    def register(formula: Rule) -> Rule:
        @lowers(*names)
        def rule(b: Builder, *args: Any, **kwargs: Any) -> Value:
            require(b.output.dtype in accepts)

            def promoted(x: Any) -> Any:
                if x is None or isinstance(x, str):
                    return x
                return operand(b, x, b.output.dtype, rounded=rounded)

            return formula(*map(promoted, args), **{k: promoted(x) for k, x in kwargs.items()})

        return formula

    return register


def _keep_integers(fn: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: fn(x) if x.dtype.is_floating_point else x


for _name in (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan"),
    *("tanh", "erf", "erfc", "erfinv", "exp", "exp2", "expm1", "lgamma", "log", "log10", "log1p"),
    *("log2", "rsqrt", "sqrt", "atan2", "copysign", "hypot"),
):
    pointwise(_name, rounded=True)(PRIMS[_name])
for _name in ("ceil", "floor", "round", "trunc"):
    pointwise(f"{_name}.default", accepts=dtypes.NUMBERS)(_keep_integers(PRIMS[_name]))
for _name in ("abs", "neg", "fmod"):
    pointwise(_name, accepts=dtypes.NUMBERS, rounded=True)(PRIMS[_name])

pointwise("maximum", "clamp_min", accepts=dtypes.ALL, rounded=True)(prims.maximum)
pointwise("minimum", "clamp_max", accepts=dtypes.ALL, rounded=True)(prims.minimum)
pointwise("reciprocal")(lambda x: 1 / x)
pointwise("frac")(lambda x: x - prims.trunc(x))
pointwise("deg2rad")(lambda x: x * (math.pi / 180))
pointwise("rad2deg")(lambda x: x * (180 / math.pi))


# Arithmetic


def _term(b: Builder, x: Any) -> Value:
    """An operand of +, - or *, where an integer that is out of range wraps around."""
    if b.output.dtype in dtypes.INTEGERS:
        return b.tensor(x, b.output.dtype)
    return operand(b, x, b.output.dtype, rounded=False)


def _summand(b: Builder, x: Any) -> Value:
    """The CPU rounds a number to 16 bits before it adds, and CUDA does not."""
    term, dtype = _term(b, x), b.output.dtype
    is_rounded = dtype in dtypes.HALVES and b.device.type == "cpu" and not isinstance(x, Value)
    return term.to(dtype).to(term.dtype) if is_rounded else term


def _scaled(b: Builder, x: Any, alpha: Any) -> Value:
    if type(alpha) is int and alpha == 1:
        return _summand(b, x)
    require(b.output.dtype.is_floating_point or dtypes.number_type(alpha) is not float)
    return _summand(b, x) * operand(b, alpha, b.output.dtype, rounded=False)


@lowers("add")
def add(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Value:
    return _summand(b, x) + _scaled(b, y, alpha)


@lowers("sub")
def sub(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Value:
    require(torch.bool not in (dtypes.result_type(x), dtypes.result_type(y)))
    return _summand(b, x) - _scaled(b, y, alpha)


@lowers("rsub")
def rsub(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Value:
    return sub(b, y, x, alpha)


def _unrounded(b: Builder, y: Any) -> Value | None:
    """The second operand of a 16-bit * or /, if eager takes it in float32.

    The CPU does so with a tensor of one element. CUDA rounds its own tensors like any other.
    """
    is_single = isinstance(y, Value) and all(size == 1 for size in y.shape)
    if is_single and b.output.dtype in dtypes.HALVES and b.device.type == "cpu":
        return y.to(torch.float32)
    return None


@lowers("mul")
def mul(b: Builder, x: Any, y: Any) -> Value:
    factor = _unrounded(b, y)
    return _term(b, x) * (_term(b, y) if factor is None else factor)


def _signs_differ(rest: Value, divisor: Value) -> Value:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


@lowers("div")
def div(b: Builder, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    dtype = b.output.dtype
    # With 16-bit floats, where eager rounds on the way decides which integer comes out.
    require(dtype != torch.bool and (rounding_mode is None or dtype not in dtypes.HALVES))
    top, bottom = operand(b, x, dtype, rounded=False), _unrounded(b, y)
    if bottom is None:
        bottom = operand(b, y, dtype, rounded=False)
    if not dtype.is_floating_point:
        if rounding_mode == "trunc":
            return top / bottom
        return top / bottom - _signs_differ(prims.fmod(top, bottom), bottom).to(dtype)

    def divided(value: Value) -> Value:
        if b.device.type != "cuda" or isinstance(y, Value):
            return value / bottom
        # On CUDA, eager multiplies by the reciprocal of a number.
        if rounding_mode is not None:
            return value * (1 / bottom)
        if type(y) in (int, float) and y != 0:
            return value * (1 / y)
        return value * (1 / b.full((), y, torch.float64)).to(value.dtype)

    quotient = divided(top)
    if rounding_mode != "floor":
        return prims.trunc(quotient) if rounding_mode == "trunc" else quotient
    # As in Python: the quotient of what is left without the remainder is all but an integer.
    rest = prims.fmod(top, bottom)
    near = divided(top - rest) - _signs_differ(rest, bottom).to(dtype)
    whole = prims.floor(near)
    whole = prims.where(near - whole > 0.5, whole + 1, whole)
    whole = prims.where(near.eq(0), prims.copysign(0.0, quotient), whole)
    return prims.where(bottom.eq(0), quotient, whole)


@lowers("floor_divide")
def floor_divide(b: Builder, x: Any, y: Any) -> Value:
    return div(b, x, y, "floor")


@pointwise("remainder", accepts=dtypes.NUMBERS, rounded=True)
def remainder(x: Value, y: Value) -> Value:
    rest = prims.fmod(x, y)
    return prims.where(_signs_differ(rest, y), rest + y, rest)


def _integer_power(x: Value, n: int) -> Value:
    if n == 1:
        return x
    root = _integer_power(x, n // 2)
    return root * root * x if n % 2 else root * root


# The exponents for which eager takes a shorter way, with other results at -0.0 and -inf.
_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: prims.sqrt,
    -0.5: prims.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@lowers("pow")
def power(b: Builder, x: Any, exponent: Any) -> Value:
    dtype = b.output.dtype
    require(dtype != torch.bool)
    base = operand(b, x, dtype)
    if type(exponent) in (int, float):
        if exponent == 0:
            return b.full(base.shape, 1, dtype)
        if not dtype.is_floating_point:
            require(exponent > 0 and dtypes.fits(exponent, dtype))
            return _integer_power(base, exponent)
        if exponent in _POWERS:
            return _POWERS[exponent](base)
    return prims.pow(base, operand(b, exponent, dtype))


@pointwise("addcmul", accepts=dtypes.NUMBERS)
def addcmul(x: Value, y: Value, z: Value, value: Any = None) -> Value:
    return x + (y * z if value is None else value * (y * z))


@pointwise("addcdiv")
def addcdiv(x: Value, y: Value, z: Value, value: Any = None) -> Value:
    return x + (y / z if value is None else value * (y / z))


@pointwise("lerp")
def lerp(start: Value, end: Value, weight: Value) -> Value:
    # Starting from the nearer end makes both ends exact.
    span = end - start
    return prims.where(prims.abs(weight) < 0.5, start + weight * span, end - span * (1 - weight))


@pointwise("sign", "sgn", accepts=dtypes.ALL)
def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise("clamp", accepts=dtypes.NUMBERS, rounded=True)
def clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    require(low is not None or high is not None)
    x = x if low is None else prims.maximum(x, low)
    return x if high is None else prims.minimum(x, high)


@pointwise("fmax", accepts=dtypes.ALL)
def fmax(x: Value, y: Value) -> Value:
    return prims.where(y.ne(y) | (x > y), x, y)


@pointwise("fmin", accepts=dtypes.ALL)
def fmin(x: Value, y: Value) -> Value:
    return prims.where(y.ne(y) | (x < y), x, y)


@pointwise("xlogy")
def xlogy(x: Value, y: Value) -> Value:
    return prims.where(x.eq(0) & y.eq(y), 0, x * prims.log(y))


@pointwise("logaddexp")
def logaddexp(x: Value, y: Value) -> Value:
    total = prims.maximum(x, y) + prims.log1p(prims.exp(-prims.abs(x - y)))
    return prims.where(x.eq(y) & prims.abs(x).eq(math.inf), x, total)


@pointwise("logaddexp2")
def logaddexp2(x: Value, y: Value) -> Value:
    total = prims.maximum(x, y) + prims.log1p(prims.exp2(-prims.abs(x - y))) * (1 / math.log(2))
    return prims.where(x.eq(y) & prims.abs(x).eq(math.inf), x, total)


@pointwise("special_xlog1py")
def xlog1py(x: Value, y: Value) -> Value:
    return prims.where(x.eq(0) & y.eq(y), 0, x * prims.log1p(y))


@pointwise("special_entr")
def entropy(x: Value) -> Value:
    return prims.where(x < 0, -math.inf, prims.where(x.eq(0), 0, -x * prims.log(x)))


@pointwise("sinc")
def sinc(x: Value) -> Value:
    angle = x * math.pi
    return prims.where(x.eq(0), 1, prims.sin(angle) / angle)


@pointwise("heaviside", accepts=dtypes.ALL)
def heaviside(x: Value, at_zero: Value) -> Value:
    return prims.where(x.eq(0), at_zero, (x > 0).to(x.dtype))


def _logit_limits(b: Builder, eps: Any) -> tuple[Value, Value]:
    # With 16 bits, the devices round the limits differently.
    require(type(eps) is float and 0 <= eps <= 0.5 and b.output.dtype not in dtypes.HALVES)
    low = b.full((), eps, b.output.dtype)
    return low, 1 - low


@lowers("logit")
def logit(b: Builder, x: Value, eps: Any = None) -> Value:
    x = operand(b, x, b.output.dtype)
    if eps is not None:
        x = clamp(x, *_logit_limits(b, eps))
    return prims.log(x / (1 - x))


@lowers("logit_backward")
def logit_backward(b: Builder, grad: Value, x: Value, eps: Any = None) -> Value:
    grad, x = (operand(b, t, b.output.dtype) for t in (grad, x))
    low, high = (0, 1) if eps is None else _logit_limits(b, eps)
    outside = math.nan if eps is None else 0
    return prims.where((x < low) | (x > high), outside, grad / (x * (1 - x)))


@lowers("nan_to_num")
def nan_to_num(b: Builder, x: Value, nan: Any = None, high: Any = None, low: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    wide, limit = operand(b, x, x.dtype), torch.finfo(x.dtype).max
    result = prims.where(wide.ne(wide), 0 if nan is None else nan, wide)
    result = prims.where(wide.eq(math.inf), limit if high is None else high, result)
    return prims.where(wide.eq(-math.inf), -limit if low is None else low, result)


# Comparisons and tests


def _predicate(name: str, formula: Callable[..., Value]) -> None:
    @lowers(name)
    def rule(b: Builder, *args: Any) -> Value:
        dtype = dtypes.result_type(*args)
        return formula(*(operand(b, x, dtype) for x in args))


def _equals(x: Value, infinity: float) -> Value:
    return x.eq(infinity) if x.dtype.is_floating_point else x.ne(x)


_predicate("eq", prims.eq)
_predicate("ne", prims.ne)
_predicate("lt", prims.lt)
_predicate("le", prims.le)
_predicate("gt", lambda x, y: x > y)
_predicate("ge", lambda x, y: x >= y)
_predicate("isnan", lambda x: x.ne(x))
_predicate("isinf", lambda x: _equals(prims.abs(x), math.inf))
_predicate("isposinf", lambda x: _equals(x, math.inf))
_predicate("isneginf", lambda x: _equals(x, -math.inf))
_predicate("signbit", lambda x: (prims.copysign(1.0, x) if x.dtype.is_floating_point else x) < 0)


# Logic and bits


def _bitwise(name: str) -> None:
    prim = PRIMS[f"bitwise_{name}"]
    lowers(f"bitwise_{name}")(lambda b, *xs: prim(*(b.tensor(x, b.output.dtype) for x in xs)))

    @lowers(f"logical_{name}")
    def logical(b: Builder, *xs: Value) -> Value:
        # Promotion may narrow a tensor of no dimensions, even to zero.
        return prim(*(x.to(dtypes.result_type(*xs)).to(torch.bool) for x in xs))


for _name in ("and", "or", "xor", "not"):
    _bitwise(_name)


def _shift(prim: Callable[..., Value], x: Value, distance: Value, beyond: Any) -> Value:
    valid = (distance >= 0) & (distance < 8 * x.dtype.itemsize)
    return prims.where(valid, prim(x, prims.where(valid, distance, 0)), beyond)


@pointwise("bitwise_left_shift", "__lshift__", accepts=dtypes.INTEGERS)
def left_shift(x: Value, distance: Value) -> Value:
    return _shift(prims.bitwise_left_shift, x, distance, 0)


@pointwise("bitwise_right_shift", "__rshift__", accepts=dtypes.INTEGERS)
def right_shift(x: Value, distance: Value) -> Value:
    return _shift(prims.bitwise_right_shift, x, distance, -(x < 0).to(x.dtype))


# Selection


@lowers("where.self")
def where(b: Builder, condition: Value, x: Any, y: Any) -> Value:
    return prims.where(condition, b.tensor(x, b.output.dtype), b.tensor(y, b.output.dtype))


@lowers("masked_fill")
def masked_fill(b: Builder, x: Value, mask: Value, value: Any) -> Value:
    require(dtypes.fits(value, x.dtype))
    return where(b, mask, value, x)

"""Torch's pointwise operators, in the few that C has. Arguments come in the order of the schema.

Tensors have been cast to the type in which torch would compute.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pyrobnn.native.nodes import UnsupportedError
from pyrobnn.native.views import Operand, View, pointwise

exp, expm1, log, log1p, sqrt, tanh, erf, floor, absolute = (
    partial(pointwise, name)
    for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "floor", "abs")
)
maximum, minimum = partial(pointwise, "maximum"), partial(pointwise, "minimum")


def sigmoid(x: View) -> View:
    return 1 / (1 + exp(-x))


def _logit(x: View) -> View:
    return log(x / (1 - x))


def sign(x: View) -> View:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def clamp(x: View, low: Operand | None = None, high: Operand | None = None) -> View:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def power(x: Operand, exponent: Operand) -> View:
    if isinstance(x, View) and not isinstance(exponent, View):
        if exponent == 0:
            return View.full(x.shape, 1, x.dtype)
        if exponent < 0 and -exponent in (0.5, 1, 2, 3):
            return 1 / power(x, -exponent)
        if exponent in (0.5, 1, 2, 3, 4):
            return (
                sqrt(x) if exponent == 0.5 else x if exponent == 1 else power(x, exponent - 1) * x
            )
    result = pointwise("pow", x, exponent)
    if not result.dtype.is_floating_point:
        raise UnsupportedError("it takes a high power of integers")
    return result


def _divide(x: View, y: Operand, rounding: str | None = None) -> View:
    if rounding is None:
        return x / y
    if rounding != "floor" or x.dtype.is_floating_point:
        raise UnsupportedError("it divides with rounding")
    return _quotient("floor_divide", x, y)


def _quotient(op: str, x: Operand, y: Operand) -> View:
    result = pointwise(op, x, y)
    if not result.dtype.is_floating_point and (isinstance(y, View) or not y):
        raise UnsupportedError("it divides by integers that may be zero")
    return result


def _lerp(start: View, end: View, weight: Any) -> View:
    weight = View.of(weight, start.dtype)
    is_near = absolute(weight) < 0.5
    return is_near.where(start, end) + is_near.where(weight, weight - 1) * (end - start)


def _logaddexp(x: View, y: View) -> View:
    return maximum(x, y) + log1p(exp(-absolute(x.eq(y).where(0, x - y))))


def _times_log(logarithm: Callable[[View], View], x: Any, y: Any) -> View:
    dtype = (x if isinstance(x, View) else y).dtype
    x, y = View.of(x, dtype), View.of(y, dtype)
    return (x.eq(0) & y.eq(y)).where(0, x * logarithm(y))


def _nan_to_num(x: View, nan: Any = None, high: Any = None, low: Any = None) -> View:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    x = x.ne(x).where(nan or 0, x.eq(math.inf).where(largest if high is None else high, x))
    return x.eq(-math.inf).where(-largest if low is None else low, x)


def _elu_backward(
    g: View, alpha: float, scale: float, input_scale: float, is_result: bool, x: View
) -> View:
    negative = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return g * (x <= 0).where(negative * input_scale, scale)


def _gelu_parts(x: View, approximate: str) -> tuple[View, View]:
    """Φ(x) or its approximation, and the derivative of that."""
    if approximate == "none":
        return (1 + erf(x * math.sqrt(0.5))) * 0.5, exp(x * x * -0.5) / math.sqrt(2 * math.pi)
    root = math.sqrt(2 / math.pi)
    inner = tanh((x + x * x * x * 0.044715) * root)
    return (1 + inner) * 0.5, (1 - inner * inner) * (1 + x * x * 0.134145) * (root / 2)


def _gelu_backward(g: View, x: View, approximate: str) -> View:
    share, slope = _gelu_parts(x, approximate)
    return g * (share + x * slope)


def _mish_backward(g: View, x: View) -> View:
    gate = tanh(log1p(exp(x)))
    return g * (gate + x * sigmoid(x) * (1 - gate * gate))


def log_sigmoid(x: View) -> View:
    return minimum(x, 0) - log1p(exp(-absolute(x)))


def _is_infinite(x: View) -> View:
    return absolute(x).eq(math.inf) if x.dtype.is_floating_point else x.ne(x)


def _logical(op: str, *operands: Any) -> View:
    return pointwise(op, *(o.to(torch.bool) if isinstance(o, View) else o for o in operands))


_IN_C = ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "erfc", "lgamma", "digamma", "sin")
_ALSO_IN_C = ("cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "atanh")
_EXACT = ("abs", "neg", "floor", "ceil", "trunc", "maximum", "minimum", "relu")

POINTWISE: dict[str, Callable[..., View]] = {
    **{name: partial(pointwise, name) for name in (*_IN_C, *_ALSO_IN_C, *_EXACT)},
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor", "not")},
    **{f"bitwise_{op}": partial(pointwise, op) for op in ("and", "or", "xor", "not")},
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else y * alpha),
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": View.__mul__,
    "div": _divide,
    "remainder": partial(_quotient, "remainder"),
    "floor_divide": partial(_divide, rounding="floor"),
    "addcmul": lambda x, y, z, value: x + y * value * z,
    "addcdiv": lambda x, y, z, value: x + y * value / z,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": power,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "sign": sign,
    "sgn": sign,
    "lerp": _lerp,
    "clamp": clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "fmin": lambda x, y: ((x < y) | y.ne(y)).where(x, y),
    "fmax": lambda x, y: ((x > y) | y.ne(y)).where(x, y),
    "logaddexp": _logaddexp,
    "xlogy": partial(_times_log, log),
    "special_xlog1py": partial(_times_log, log1p),
    "nan_to_num": _nan_to_num,
    "threshold": lambda x, limit, value: (x <= limit).where(value, x),
    "threshold_backward": lambda g, x, limit: (x <= limit).where(0, g),
    "leaky_relu": lambda x, slope: (x > 0).where(x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, _: (x > 0).where(g, g * slope),
    "hardtanh": clamp,
    "hardtanh_backward": lambda g, x, low, high: ((x <= low) | (x >= high)).where(0, g),
    "hardshrink": lambda x, limit: (absolute(x) <= limit).where(0, x),
    "elu": lambda x, alpha, scale, input_scale: (x > 0).where(
        x * scale, expm1(x * input_scale) * (alpha * scale)
    ),
    "elu_backward": _elu_backward,
    "sigmoid": sigmoid,
    "logit": lambda x, eps: _logit(x if eps is None else clamp(x, eps, 1 - eps)),
    "logit_backward": lambda g, x, eps: ((x < (eps or 0)) | (x > 1 - (eps or 0))).where(
        math.nan if eps is None else 0, g / (x * (1 - x))
    ),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": lambda g, x: g * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "gelu": lambda x, approximate: x * _gelu_parts(x, approximate)[0],
    "gelu_backward": _gelu_backward,
    "mish": lambda x: x * tanh(log1p(exp(x))),
    "mish_backward": _mish_backward,
    "softplus": lambda x, beta, limit: (x * beta > limit).where(x, log1p(exp(x * beta)) / beta),
    "softplus_backward": lambda g, x, beta, limit: (x * beta > limit).where(
        g, g * exp(x * beta) / (exp(x * beta) + 1)
    ),
    "log_sigmoid_backward": lambda g, x, _: g * sigmoid(-x),
}

TESTS: dict[str, Callable[..., View]] = {
    "eq": View.eq,
    "ne": View.ne,
    "lt": View.__lt__,
    "le": View.__le__,
    "gt": View.__gt__,
    "ge": View.__ge__,
    "isnan": lambda x: x.ne(x),
    "isinf": _is_infinite,
    "isposinf": lambda x: _is_infinite(x) & (x > 0),
    "isneginf": lambda x: _is_infinite(x) & (x < 0),
}

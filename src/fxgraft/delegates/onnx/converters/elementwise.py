"""Functions of single elements.

The runtime's `Sigmoid`, `Softplus` and the like are exact only next to 1, so tails are written with `Exp`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from fxgraft.delegates.onnx.builder import SAME_SHAPES, Builder, Value, wide
from fxgraft.delegates.onnx.converters.table import Converter, converts, require, static


def promoting(names: str) -> Callable[[Converter], Converter]:
    """Register a converter whose positional arguments are first rounded to the result's dtype, and then widened."""

    def register(converter: Converter) -> Converter:
        def convert(g: Builder, *operands: Any, **options: Any) -> Value:
            return converter(g, *(_as(g, x, g.result.dtype) for x in operands), **options)

        converts(names)(convert)
        return converter

    return register


def _as(g: Builder, operand: Any, dtype: torch.dtype) -> Any:
    return None if operand is None else g.tensor(operand, dtype).widened()


def _factor(g: Builder, operand: Any) -> Value:
    """Torch does not round a single number that a half-precision tensor is multiplied or divided by."""
    is_single = not isinstance(operand, Value) or all(size == 1 for size in operand.shape)
    return _as(g, operand, wide(g.result.dtype) if is_single and g.result.is_floating_point() else g.result.dtype)


def _scaled(g: Builder, x: Value, alpha: Any) -> Value:
    if alpha == 1:
        return x
    require(g.result.dtype in (torch.float32, torch.int32, torch.int64), "without alpha in this dtype")
    # Torch multiplies and adds in one step, with no rounding or overflow in between.
    exact = torch.float64 if x.dtype.is_floating_point else x.dtype
    return x.to(exact) * g.tensor(alpha, x.dtype).to(exact)


@promoting("add.Tensor add.Scalar")
def add(g: Builder, x: Value, y: Value, *, alpha: Any = 1) -> Value:
    if alpha == 1 and x.shape == y.shape:
        return g.Add(x, y, doc_string=SAME_SHAPES)
    y = _scaled(g, y, alpha)
    return x.to(y.dtype) + y


@promoting("sub.Tensor sub.Scalar")
def sub(g: Builder, x: Value, y: Value, *, alpha: Any = 1) -> Value:
    y = _scaled(g, y, alpha)
    return x.to(y.dtype) - y


@converts("rsub.Tensor rsub.Scalar")
def rsub(g: Builder, x: Value, y: Any, alpha: Any = 1) -> Value:
    return sub(g, _as(g, y, g.result.dtype), _as(g, x, g.result.dtype), alpha=alpha)


converts("mul.Tensor mul.Scalar")(lambda g, x, y: _as(g, x, g.result.dtype) * _factor(g, y))
converts("div.Tensor div.Scalar")(lambda g, x, y: _as(g, x, g.result.dtype) / _factor(g, y))


def _dividend(g: Builder, x: Any) -> Value:
    is_promoted = isinstance(x, Value) and x.dtype.is_floating_point != g.result.is_floating_point()
    require(not is_promoted, "for a dividend and a divisor of one kind")
    return g.tensor(x, g.result.dtype)


def _divisor(g: Builder, x: Value, y: Any) -> Value:
    """An integer division by 0, or of the lowest number by -1, would end the process."""
    require(not x.dtype.is_floating_point and type(y) is int and y > 0, "for integers and a constant positive divisor")
    require(y <= torch.iinfo(x.dtype).max, "for a divisor that the dtype holds")
    return g.tensor(y, wide(x.dtype))


def _integer_rest(g: Builder, x: Value, y: Any) -> Value:
    """The runtime's `Mod` with C's sign goes through doubles."""
    divisor = _divisor(g, x, y)
    return x - x / divisor * divisor


@converts("fmod.Tensor fmod.Scalar")
def fmod(g: Builder, x: Any, y: Any) -> Value:
    x = _dividend(g, x)
    return g.Mod(x, g.tensor(y, x.dtype), fmod=1) if x.dtype.is_floating_point else _integer_rest(g, x, y)


def remainder(g: Builder, x: Any, y: Any) -> Value:
    require(isinstance(x, Value), "for a dividend that is a tensor")
    if not x.dtype.is_floating_point:
        return g.Mod(x, _divisor(g, x, y))
    y = g.tensor(y, x.dtype)
    rest = g.Mod(x, y, fmod=1)
    return g.where(~g.Equal(rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def floor_divide(g: Builder, x: Any, y: Any) -> Value:
    require(isinstance(x, Value), "for a dividend that is a tensor")
    return x / _divisor(g, x, y) - (_integer_rest(g, x, y) < 0).to(wide(x.dtype))


converts("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(lambda g, x, y: remainder(g, _dividend(g, x), y))


@converts("div.Tensor_mode div.Scalar_mode floor_divide floor_divide.Scalar")
def divide(g: Builder, x: Any, y: Any, *, rounding_mode: str | None = "floor") -> Value:
    x = g.tensor(x, g.result.dtype)
    if rounding_mode is None:
        return x / _factor(g, y)
    return floor_divide(g, x, y) if rounding_mode == "floor" else x / _divisor(g, x, y)


_POWERS: dict[float, Callable[[Builder, Value], Value]] = {
    1: lambda g, x: x,
    2: lambda g, x: x * x,
    3: lambda g, x: x * x * x,
    0.5: lambda g, x: g.Sqrt(x),
    -0.5: lambda g, x: 1 / g.Sqrt(x),
    -1: lambda g, x: 1 / x,
    -2: lambda g, x: 1 / (x * x),
}
"""The exponents for which torch does not call `pow`, from which they differ at zeros and infinities."""


@converts("pow.Tensor_Scalar")
def power_of_number(g: Builder, x: Value, exponent: Any) -> Value:
    static(exponent)
    require(x.dtype != torch.bool, "for numbers")
    require(not 2**24 < abs(exponent) < math.inf, "for an exponent whose parity float32 holds")
    x = _as(g, x, g.result.dtype)
    if exponent in _POWERS and (g.result.dtype != torch.float16 or abs(exponent) != 0.5):
        return _POWERS[exponent](g, x)
    return power(g, x, _as(g, exponent, g.result.dtype))


@promoting("pow.Tensor_Tensor pow.Scalar")
def power(g: Builder, x: Value, exponent: Value) -> Value:
    require(x.dtype.is_floating_point, "for floating point, or a square or cube")
    return g.Pow(x, exponent)


def _unary(op_type: str) -> Callable[[Builder, Value], Value]:
    return lambda g, x: g.node(op_type, x)


def _rounding(function: Callable[[Builder, Value], Value]) -> Callable[[Builder, Value], Value]:
    return lambda g, x: function(g, x) if x.dtype.is_floating_point else x


for _op_type in "Neg Abs Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh".split():  # noqa: SIM905
    promoting(_op_type.lower())(_unary(_op_type))
for _op_type in ("Floor", "Ceil", "Round"):
    promoting(_op_type.lower())(_rounding(_unary(_op_type)))

promoting("trunc")(_rounding(lambda g, x: g.where(x < 0, g.Ceil(x), g.Floor(x))))
promoting("sign sgn")(lambda g, x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
promoting("reciprocal")(_POWERS[-1])
promoting("rsqrt")(_POWERS[-0.5])
promoting("tanh")(lambda g, x: g.where(g.Abs(x) < 1e-17, x, g.Tanh(x)))
promoting("exp2")(lambda g, x: g.Pow(2, x))
promoting("log2")(lambda g, x: g.Log(x) / math.log(2))
promoting("log10")(lambda g, x: g.Log(x) / math.log(10))
promoting("sigmoid")(lambda g, x: g.Reciprocal(g.Exp(-x) + 1))
promoting("sigmoid_backward")(lambda g, grad, y: grad * (1 - y) * y)
promoting("silu")(lambda g, x: x / (g.Exp(-x) + 1))
promoting("relu")(lambda g, x: g.Relu(x) if x.dtype.is_floating_point else _larger(g, x, 0))


@promoting("gelu")
def gelu(g: Builder, x: Value, *, approximate: str = "none") -> Value:
    if x.dtype == torch.float32 and "Gelu" not in g.inexact:
        return g.Gelu(x, approximate=approximate)
    if approximate == "tanh":  # The runtime's own has float32 constants.
        return x * 0.5 * (g.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (g.Erf(x * math.sqrt(0.5)) + 1)


@promoting("log1p")
def log1p(g: Builder, x: Value) -> Value:
    """The quotient makes up for the rounding of `1 + x`."""
    rounded = x + 1
    return g.where(g.Equal(rounded, 1) | g.Equal(x, math.inf), x, g.Log(rounded) * (x / (rounded - 1)))


@promoting("expm1")
def expm1(g: Builder, x: Value) -> Value:
    return g.where(g.Abs(x) < 1e-17, x, g.Tanh(x / 2) * (g.Exp(x) + 1))


def _larger(g: Builder, x: Value, y: Any) -> Value:
    """Some releases of the runtime compare only a part of an int64 in `Max` and `Min`."""
    return g.Max(x, y) if x.dtype.is_floating_point else g.where(x < y, y, x)


def _smaller(g: Builder, x: Value, y: Any) -> Value:
    return g.Min(x, y) if x.dtype.is_floating_point else g.where(x > y, y, x)


promoting("maximum clamp_min.Tensor")(_larger)
promoting("minimum clamp_max.Tensor")(_smaller)


@promoting("clamp.Tensor")
def clamp_by_tensors(g: Builder, x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else _larger(g, x, min)
    return x if max is None else _smaller(g, x, max)


@converts("clamp clamp_min")
def clamp(g: Builder, x: Value, min: Any = None, max: Any = None) -> Value:
    x, low, high = (_as(g, operand, g.result.dtype) for operand in (x, min, max))
    has_nan = any(isinstance(bound, float) and math.isnan(bound) for bound in (min, max))
    if has_nan or not x.dtype.is_floating_point:
        return clamp_by_tensors(g, x, low, high)
    return g.Clip(x, -math.inf if low is None else low, math.inf if high is None else high)


converts("clamp_max")(lambda g, x, max: clamp(g, x, None, max))
converts("hardtanh")(lambda g, x, min_val=-1, max_val=1: clamp(g, x, min_val, max_val))


@converts("where.self")
def where(g: Builder, condition: Value, chosen: Value, other: Value) -> Value:
    return g.where(condition.to(torch.bool), chosen.to(g.result.dtype), other.to(g.result.dtype))


@converts("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(g: Builder, x: Value, mask: Value, value: Any) -> Value:
    is_plain = x.dtype.is_floating_point and not isinstance(value, Value) and (value == 0 or abs(value) > 1e-30)
    return g.where(mask, value if is_plain else g.tensor(value, x.dtype), x)


@converts("threshold_backward")
def threshold_backward(g: Builder, grad: Value, x: Value, threshold: Any) -> Value:
    require(grad.dtype == x.dtype and x.dtype.is_floating_point, "for one floating-point dtype")
    return g.where(x <= threshold, 0, grad)


def _common_dtype(x: Value, y: Any) -> torch.dtype:
    def example(operand: Any) -> Any:
        if not isinstance(operand, Value):
            return operand
        if operand.is_number:
            return torch.zeros((), dtype=operand.dtype, device="cpu").item()
        return torch.empty([1] * operand.rank, dtype=operand.dtype, device="meta")

    return torch.result_type(example(x), example(y))


def _compare(op_type: str, g: Builder, x: Value, y: Any) -> Value:
    dtype = _common_dtype(x, y)
    return g.node(op_type, g.tensor(x, dtype), g.tensor(y, dtype))


_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
for _name, _op_type in _COMPARISONS.items():
    converts(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_compare, _op_type))
converts("ne.Tensor ne.Scalar")(lambda g, x, y: ~_compare("Equal", g, x, y))
converts("isnan")(lambda g, x: ~g.Equal(x, x))
converts("isinf")(lambda g, x: g.Equal(g.Abs(x.to(torch.promote_types(x.dtype, torch.float32))), math.inf))


def _logical(op_type: str, g: Builder, *operands: Any) -> Value:
    return g.node(op_type, *(g.tensor(x, torch.bool) for x in operands))


def _bitwise(op_type: str, g: Builder, *operands: Any) -> Value:
    prefix = "" if g.result.dtype == torch.bool else "Bitwise"
    return g.node(prefix + op_type, *(g.tensor(x, g.result.dtype) for x in operands))


for _op_type in ("And", "Or", "Xor", "Not"):
    _name = _op_type.lower()
    converts(f"logical_{_name}")(functools.partial(_logical, _op_type))
    _overloads = "bitwise_not" if _name == "not" else f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar"
    converts(_overloads)(functools.partial(_bitwise, _op_type))

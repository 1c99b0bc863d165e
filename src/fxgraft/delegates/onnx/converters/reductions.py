"""Sums, extremes and softmax. The runtime's reductions overlook NaN, and take integers through doubles."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fxgraft.delegates.onnx.builder import Builder, Value
from fxgraft.delegates.onnx.converters.table import axis, converts, require, static

_SHORT_SUM = 256
"""The runtime adds one by one where torch adds in pairs, so a longer sum is made in float64."""


def _axes(x: Value, dim: int | Sequence[int] | None) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(axis(x, dim) for dim in dims) if x.rank else []


def _reduce(g: Builder, op_type: str, x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return g.node(op_type, x, axes, keepdims=int(keepdim)) if axes else x


def _count(x: Value, axes: Sequence[int]) -> Any:
    return math.prod(x.size(dim) for dim in axes)


def _total(g: Builder, x: Value, axes: Sequence[int], keepdim: bool, count: Any) -> Value:
    if not x.dtype.is_floating_point:
        for dim in axes:
            x = g.Gather(g.CumSum(x, g.int64(dim)), [-1], axis=dim)
        return g.Squeeze(x, axes) if axes and not keepdim else x
    x = x.to(torch.float64) if isinstance(count, Value) or count > _SHORT_SUM else x
    return _reduce(g, "ReduceSum", x, axes, keepdim) + 0  # Torch starts from 0, so no sum is -0.0.


@converts("sum sum.dim_IntList prims::sum")
def sum_(g: Builder, x: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    require(g.result.dtype != torch.bool, "for numbers")
    return _total(g, x.to(g.result.dtype), _axes(x, dim), keepdim, _count(x, _axes(x, dim)))


def average(g: Builder, x: Value, axes: Sequence[int], keepdim: bool, count: Any, correction: Any = 0) -> Value:
    """Return the sum of `count` elements, divided by `count - correction`."""
    total = _total(g, x, axes, keepdim, count)
    return (
        total / g.Max(g.tensor(count, total.dtype) - correction, 0)
        if correction
        else total / g.tensor(count, total.dtype)
    )


@converts("mean mean.dim")
def mean(g: Builder, x: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    require(g.result.dtype.itemsize >= x.dtype.itemsize and x.dtype.is_floating_point, "without a narrower dtype")
    return average(g, x.to(g.result.dtype), _axes(x, dim), keepdim, _count(x, _axes(x, dim)))


@converts("var.correction")
def variance(g: Builder, x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Value:
    static(correction)
    axes, exact = _axes(x, dim), x.to(torch.float64)
    centred = exact - average(g, exact, axes, True, count := _count(x, axes))
    return average(g, centred * centred, axes, keepdim, count, 1 if correction is None else correction)


converts("std.correction")(lambda g, *args, **options: g.Sqrt(variance(g, *args, **options)))


@converts("linalg_vector_norm")
def vector_norm(
    g: Builder, x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    require(ord in (1, 2), "for the orders 1 and 2")
    x, axes = x.to(g.result.dtype), _axes(x, dim)
    if ord == 1 or (axes and _count(x, axes) == 1):
        return _total(g, g.Abs(x), axes, keepdim, _count(x, axes))
    return g.Sqrt(_total(g, x * x, axes, keepdim, _count(x, axes)))


@converts("cumsum")
def cumsum(g: Builder, x: Value, dim: int, *, dtype: Any = None) -> Value:
    x = x.to(g.result.dtype)
    return g.CumSum(x.to(torch.float64) if x.dtype == torch.float32 else x, g.int64(axis(x, dim))) + 0


def _any(g: Builder, flags: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return _reduce(g, "ReduceMax", flags, axes, keepdim).to(torch.bool)


@converts("any any.dim any.dims")
def any_(g: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _any(g, x.to(torch.bool), [] if dim in ([], ()) else _axes(x, dim), keepdim)


@converts("all all.dim all.dims")
def all_(g: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return ~_any(g, ~x.to(torch.bool), [] if dim in ([], ()) else _axes(x, dim), keepdim)


def _position(which: str, g: Builder, x: Value, dim: int) -> Value:
    """The position of the first NaN, or else of the first extreme. The dimension is kept."""
    position = g.node(f"Arg{which}", x, axis=dim)
    if not x.dtype.is_floating_point:
        return position
    is_nan = ~g.Equal(x, x)
    return g.where(_any(g, is_nan, [dim], True), g.ArgMax(is_nan, axis=dim), position)


def _extreme_and_position(which: str, g: Builder, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    position = _position(which, g, x, dim := axis(x, dim))
    both = [g.GatherElements(x, position, axis=dim), position]
    return both if keepdim else [g.Squeeze(result, [dim]) for result in both]


def _arg_extreme(which: str, g: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None:
        return g.reshape(_position(which, g, g.reshape(x, [-1]), 0), [1] * g.result.dim())
    return _extreme_and_position(which, g, x, dim, keepdim)[1]


def _extreme(which: str, g: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    axes = _axes(x, dim)
    if x.dtype.is_floating_point:
        has_nan = _any(g, ~g.Equal(x, x), axes, keepdim)
        return g.where(has_nan, math.nan, _reduce(g, f"Reduce{which}", x, axes, keepdim))
    for dim in axes:
        x = g.GatherElements(x, _position(which, g, x, dim), axis=dim)
    return g.Squeeze(x, axes) if axes and not keepdim else x


for _which in ("Max", "Min"):
    _name = _which.lower()
    converts(f"{_name} a{_name}")(functools.partial(_extreme, _which))
    converts(f"{_name}.dim")(functools.partial(_extreme_and_position, _which))
    converts(f"arg{_name}")(functools.partial(_arg_extreme, _which))


@converts("_softmax")
def softmax(g: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    """The runtime's `Softmax` gives 0 for a denormal, whose logarithm is finite in torch."""
    axes = [axis(x, dim)]
    powers = g.Exp(x - g.ReduceMax(x, axes))
    return powers / _total(g, powers, axes, True, _count(x, axes)).to(powers.dtype)


@converts("_log_softmax")
def log_softmax(g: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    axes = [axis(x, dim)]
    shifted = x - g.ReduceMax(x, axes)
    return shifted - g.Log(_total(g, g.Exp(shifted), axes, True, _count(x, axes))).to(shifted.dtype)


@converts("_safe_softmax")
def safe_softmax(g: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    x = x.to(g.result.dtype)
    return g.where(_any(g, ~g.Equal(x, -math.inf), [axis(x, dim)], True), softmax(g, x, dim, False), 0)

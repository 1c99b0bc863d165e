"""Arithmetic on dynamic sizes, which decompositions bring into a block."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from fxgraft.delegates.onnx.builder import Builder, Value
from fxgraft.delegates.onnx.converters.elementwise import floor_divide, remainder
from fxgraft.delegates.onnx.converters.table import CONVERTERS, converts


def _on_numbers(function: Callable[..., Value]) -> Callable[..., Value]:
    def convert(g: Builder, *numbers: Any) -> Value:
        dtype = torch.float64 if isinstance(g.result, (float, torch.SymFloat)) else torch.int64
        return function(g, *(number.to(dtype) if isinstance(number, Value) else number for number in numbers))

    return convert


_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    operator.add: lambda g, x, y: x + y,
    operator.sub: lambda g, x, y: x - y,
    operator.mul: lambda g, x, y: x * y,
    operator.truediv: lambda g, x, y: x / y,
    operator.neg: lambda g, x: -x,
    operator.floordiv: floor_divide,
    operator.mod: remainder,
    torch.sym_max: lambda g, x, y: g.Max(x, y),
    torch.sym_min: lambda g, x, y: g.Min(x, y),
    torch.sym_float: lambda g, x: x,
}
CONVERTERS.update({target: _on_numbers(function) for target, function in _FUNCTIONS.items()})
converts("sym_size.int")(lambda g, x, dim: g.int64(x.size(dim)))
converts("sym_numel")(lambda g, x: g.ReduceProd(g.Shape(x), keepdims=0))

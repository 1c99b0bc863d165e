"""Arithmetic on dynamic sizes, which decompositions bring into a block."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from fxgraft.delegates.onnx.builder import Builder, Value, one_node
from fxgraft.delegates.onnx.converters.elementwise import floor_divide, remainder
from fxgraft.delegates.onnx.converters.table import CONVERTERS, converts


def _converts(target: Callable[..., Any], function: Callable[..., Value]) -> None:
    def convert(g: Builder, *numbers: Any) -> Value:
        dtype = torch.float64 if isinstance(g.result, (float, torch.SymFloat)) else torch.int64
        return function(g, *(number.to(dtype) if isinstance(number, Value) else number for number in numbers))

    CONVERTERS[target] = convert


for _function in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg):
    _converts(_function, lambda g, *numbers, function=_function: function(*numbers))
_converts(operator.floordiv, floor_divide)
_converts(operator.mod, remainder)
_converts(torch.sym_max, one_node("Max"))
_converts(torch.sym_min, one_node("Min"))
_converts(torch.sym_float, lambda g, x: x)
converts("sym_size.int")(lambda g, x, dim: g.int64(x.size(dim)))
converts("sym_numel")(lambda g, x: g.ReduceProd(g.Shape(x), keepdims=0))

"""The constants in a graph, however they are written."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import arguments
from fxgraft.graph.values import attribute, value_of
from fxgraft.lower.floats import OPEN_FLOAT
from fxgraft.rewrite.terms import Ref, seen_through

aten = torch.ops.aten

NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat)
_ARITHMETIC: dict[Any, Any] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.true_divide.Tensor: operator.truediv,
    aten.pow.Tensor_Tensor: operator.pow,
    aten.pow.Tensor_Scalar: operator.pow,
    aten.neg.default: operator.neg,
    aten.sqrt.default: lambda number: number**0.5,
    aten.reciprocal.default: lambda number: 1.0 / number,
}


def number_in(operand: Any) -> Any:
    """The number that an operand is: itself, a constant of no dimensions, or a float that Dynamo made an input."""
    if not isinstance(operand, Ref):
        return operand if isinstance(operand, NUMBERS) else None
    if not isinstance(operand.value, torch.Tensor) or operand.value.dim() or operand.node is None:
        return None
    number = _computed(operand.node)
    if isinstance(number, (int, float)):
        with fakes.real_tensors():
            for each in reversed(operand.chain()):
                number = torch.tensor(number, dtype=torch.float64).to(each.value.dtype).item()
    return number


def _computed(node: Any) -> Any:
    if not isinstance(node, fx.Node) or not isinstance(value := value_of(node), torch.Tensor):
        return value_of(node)
    if value.dim():
        return None
    if (source := seen_through(node)) is not None:
        return _computed(source)
    if node.op == "placeholder":
        return node.meta.get(OPEN_FLOAT)
    if node.op == "get_attr":
        with fakes.real_tensors():
            return None if isinstance(attribute(node), fakes.FakeTensor) else attribute(node).item()
    if node.target in (aten.scalar_tensor.default, aten.full.default):
        given = arguments(node)
        return value_of(given.get("s", given.get("fill_value")))
    if node.target in _ARITHMETIC and value.dtype == torch.float64 and not node.kwargs:
        parts = [_computed(each) for each in node.args]
        if any(isinstance(each, torch.SymFloat) for each in parts) and all(each is not None for each in parts):
            return _ARITHMETIC[node.target](*parts)
    return None


def is_float_input(number: Any) -> bool:
    """Whether the number comes from Python floats that Dynamo left open, and from no size."""
    symbols = fakes.symbols_in(number)
    return (
        isinstance(number, torch.SymFloat) and fakes.hint(number) is not None and not any(s.is_integer for s in symbols)
    )


def same_number(first: Any, second: Any, dtype: torch.dtype | None) -> bool:
    """Whether two numbers give one result in an op that yields `dtype`: below float64, kernels round them."""
    first, second = fakes.plain(first), fakes.plain(second)
    if not (isinstance(first, (int, float)) and isinstance(second, (int, float))):
        return bool(first == second)
    if first == second:
        return math.copysign(1, first) == math.copysign(1, second)
    if dtype is not None and dtype.is_floating_point and dtype != torch.float64:
        with np.errstate(over="ignore"):
            if np.float32(first) == np.float32(second):
                return True
    return math.isnan(first) and math.isnan(second)

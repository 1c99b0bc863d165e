"""The constants in a graph, however they are written."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import effects
from fxgraft.graph.meta import OPEN_FLOAT
from fxgraft.graph.traits import aten
from fxgraft.graph.values import attribute, evaluate, value_of
from fxgraft.rewrite.terms import Ref, seen_through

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
    """Return the number that an operand is: itself, a constant of no dimensions, or a float made an input."""
    if not isinstance(operand, Ref):
        return operand if isinstance(operand, NUMBERS) else None
    if not isinstance(operand.value, torch.Tensor) or operand.value.dim() or operand.node is None:
        return None
    constant = _constant(operand.node)
    if constant is None:
        return _from_open_floats(operand.node)
    with fakes.real_tensors():
        return constant.item()


def _constant(node: fx.Node) -> Any:
    """Return the real value of a node of no dimensions that is computed from constants alone."""
    if getattr(value_of(node), "ndim", None) != 0:
        return None
    if node.op == "get_attr":
        return None if isinstance(attribute(node), fakes.FakeTensor) else attribute(node)
    is_pure = getattr(node.target, "namespace", None) in ("aten", "prims") and not effects.has_effect(node)
    if not is_pure or "empty" in str(node.target):
        return None
    known = {}
    for source in node.all_input_nodes:
        known[source] = _constant(source)
        if known[source] is None:
            return None
    with fakes.real_tensors():
        return evaluate(node, known)


def _from_open_floats(node: fx.Node) -> Any:
    """Return the symbolic float that a node is. Lowering turns arithmetic on one into ops on float64 tensors."""
    value, source = value_of(node), seen_through(node)
    if getattr(value, "ndim", None) != 0 or value.dtype not in (torch.float32, torch.float64):
        return None
    if source is not None:
        return _from_open_floats(source)
    if node.op == "placeholder":
        return node.meta.get(OPEN_FLOAT)
    if node.target is aten.scalar_tensor.default:
        return value_of(node.args[0])
    if node.target in _ARITHMETIC and value.dtype == torch.float64 and not node.kwargs:
        parts = [_from_open_floats(arg) if isinstance(arg, fx.Node) else arg for arg in node.args]
        if all(part is not None for part in parts):
            return _ARITHMETIC[node.target](*parts)
    return None


def is_float_input(number: Any) -> bool:
    """Return whether the number comes from Python floats that Dynamo left open, and from no size."""
    from_sizes = any(symbol.is_integer for symbol in fakes.symbols_in(number))
    return isinstance(number, torch.SymFloat) and fakes.hint(number) is not None and not from_sizes


def same_number(first: Any, second: Any, dtype: torch.dtype | None) -> bool:
    """Return whether two numbers give one result in an op that yields `dtype`: below float64, kernels round them."""
    first, second = fakes.to_sympy(first), fakes.to_sympy(second)
    if not (isinstance(first, (int, float)) and isinstance(second, (int, float))):
        return bool(first == second)
    if first == second:
        return math.copysign(1, first) == math.copysign(1, second)
    if dtype is not None and dtype.is_floating_point and dtype != torch.float64:
        with np.errstate(over="ignore"):
            if np.float32(first) == np.float32(second):
                return True
    return math.isnan(first) and math.isnan(second)

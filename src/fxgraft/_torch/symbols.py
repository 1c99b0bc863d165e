"""Giving a dynamic size a value."""

from __future__ import annotations

from typing import Any

import sympy
import torch

from fxgraft._torch import fakes


def may_be(mode: fakes.FakeTensorMode, symbol: sympy.Symbol, value: int) -> bool:
    """Whether the graph's guards allow this value, with the other sizes as they are in the call being compiled."""
    env = mode.shape_env
    if env is None or value not in env.var_to_range[symbol]:
        return False
    values = {**env.backed_var_to_val, symbol: sympy.Integer(value)}
    return all(each.expr.xreplace(values) is sympy.true for each in env.guards if symbol in each.expr.free_symbols)


def fixed(example: Any, mode: fakes.FakeTensorMode, symbol: sympy.Symbol, value: int) -> Any:
    """A fake tensor or a number like `example`, with `value` in the symbol's place."""
    if symbol not in fakes.symbols_in(example):
        return example
    env: Any = mode.shape_env
    if isinstance(example, torch.Tensor):
        shape, strides, (offset,) = (
            [fixed(each, mode, symbol, value) for each in numbers]
            for numbers in (example.shape, example.stride(), [example.storage_offset()])
        )
        with fakes.real_tensors(), mode, torch.inference_mode(False), fakes.guards_ignored(mode):
            return fakes.empty_at(shape, strides, offset, example.dtype, example.device)
    expression = example.node.expr.xreplace({symbol: sympy.Integer(value)})
    if not expression.free_symbols:
        return example.node.pytype(expression)
    return env.create_symintnode(expression, hint=int(expression.xreplace(env.backed_var_to_val)))

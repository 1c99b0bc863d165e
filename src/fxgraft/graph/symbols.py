"""Reasoning about dynamic sizes without adding a guard, which would narrow the sizes that a graph serves."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch

from fxgraft._torch import fakes

_SIZES_TRIED = (*range(2, 13), 16, 63, 64, 1023, 1024, 2**20 + 1, 2**40, 2**40 + 1)


class GuardNeeded(Exception):
    """Code took a decision that holds for only some values of a dynamic size."""


def guards_forbidden(mode: fakes.FakeTensorMode) -> AbstractContextManager[None]:
    """Raise `GuardNeeded` in place of adding a guard, unless it says nothing new, as `n // 2 <= n` does not."""
    return fakes.checking_guards(mode.shape_env, _check)


def always_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether two shapes, or two sets of strides, are equal for all the sizes that the graph serves."""
    if list(map(fakes.hint, first)) != list(map(fakes.hint, second)):
        return False
    pairs = [pair for pair in zip(first, second, strict=True) if fakes.to_sympy(pair[0]) != fakes.to_sympy(pair[1])]
    symbolic = [size for pair in pairs for size in pair if isinstance(size, fakes.SYMBOLIC)]
    try:
        with fakes.checking_guards(symbolic[0].node.shape_env if symbolic else None, _check):
            return all(fakes.hint(a) is not None and bool(a == b) for a, b in pairs)
    except GuardNeeded:
        return False


def may_be(mode: fakes.FakeTensorMode, symbol: sympy.Symbol, value: int) -> bool:
    """Return whether the graph's guards allow this value, with the other sizes as they are in this call."""
    env = mode.shape_env
    if env is None or value not in env.var_to_range[symbol]:
        return False
    values = {**env.backed_var_to_val, symbol: sympy.Integer(value)}
    return all(guard.expr.xreplace(values) is sympy.true for guard in env.guards if symbol in guard.expr.free_symbols)


def fixed(example: Any, mode: fakes.FakeTensorMode, symbol: sympy.Symbol, value: int) -> Any:
    """Return a fake tensor or a number like `example`, with `value` in the symbol's place."""
    if symbol not in fakes.symbols_in(example):
        return example
    env: Any = mode.shape_env
    if isinstance(example, torch.Tensor):
        numbers = tuple(example.shape), example.stride(), example.storage_offset()
        shape, strides, offset = fakes.tree_map(lambda number: fixed(number, mode, symbol, value), numbers)
        with fakes.real_tensors(), mode, torch.inference_mode(False), fakes.guards_ignored(mode):
            return fakes.empty_at(shape, strides, offset, example.dtype, example.device)
    expression = example.node.expr.xreplace({symbol: sympy.Integer(value)})
    if not expression.free_symbols:
        return example.node.pytype(expression)
    return env.create_symintnode(expression, hint=int(expression.xreplace(env.backed_var_to_val)))


def _check(env: Any, expression: sympy.Basic, value: sympy.Basic) -> None:
    if not _seems_implied(env, expression, value):
        raise GuardNeeded(str(expression))


def _seems_implied(env: Any, expression: sympy.Basic, value: sympy.Basic) -> bool:
    """Try sizes to tell if a guard is implied. It is then added, so a wrong yes costs at most a recompile."""
    symbols = expression.free_symbols
    if not all(symbol.is_integer and symbol in env.backed_var_to_val for symbol in symbols):
        return False
    now = {symbol: env.backed_var_to_val[symbol] for symbol in symbols}
    known = [guard.expr for guard in env.guards if guard.expr.free_symbols <= symbols]
    landmarks = (*expression.atoms(sympy.Integer), *now.values())
    near = [abs(int(number)) + step for number in landmarks for step in (-1, 0, 1)]
    groups = [symbols, *([symbol] for symbol in symbols if len(symbols) > 1)]
    for size, changed in itertools.product(dict.fromkeys([*_SIZES_TRIED, *near]), groups):
        sizes = now | dict.fromkeys(changed, sympy.Integer(size))
        in_range = all(size in env.var_to_range[symbol] for symbol in changed)
        if in_range and all(_gives(guard, sizes) for guard in known) and not _gives(expression, sizes, value):
            return False
    return True


def _gives(expression: sympy.Basic, sizes: dict[Any, Any], value: Any = sympy.true) -> bool:
    try:
        return bool(expression.xreplace(sizes) == value)
    except (ZeroDivisionError, AssertionError):  # Torch's own `Mod` asserts on a negative operand.
        return False

"""Running code on dynamic sizes without letting it narrow the sizes that a graph serves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import sympy

from fxgraft._torch.fakes import SYMBOLIC, FakeTensorMode, hint, to_sympy

_SIZES_TRIED = (*range(2, 13), 16, 63, 64, 1023, 1024, 2**20 + 1, 2**40, 2**40 + 1)


class GuardNeeded(Exception):
    """Code took a decision that holds for only some values of a dynamic size."""


def guards_forbidden(mode: FakeTensorMode) -> AbstractContextManager[None]:
    """Raise `GuardNeeded` in place of adding a guard, unless it says nothing new, as `n // 2 <= n` does not."""
    return _forbidden(mode.shape_env)


def always_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two shapes, or two sets of strides, are equal for all the sizes that the graph serves."""
    if list(map(hint, first)) != list(map(hint, second)):
        return False
    pairs = [pair for pair in zip(first, second, strict=True) if to_sympy(pair[0]) != to_sympy(pair[1])]
    symbolic = [each for pair in pairs for each in pair if isinstance(each, SYMBOLIC)]
    try:
        with _forbidden(symbolic[0].node.shape_env if symbolic else None):
            return all(hint(a) is not None and bool(a == b) for a, b in pairs)
    except GuardNeeded:
        return False


@contextmanager
def _forbidden(env: Any) -> Iterator[None]:
    if env is None or "_check_frozen" in vars(env):
        yield
        return
    vars(env)["_check_frozen"] = functools.partial(_check, env)  # It calls this before it adds a guard.
    try:
        yield
    finally:
        del vars(env)["_check_frozen"]


def _check(env: Any, expression: sympy.Basic, value: sympy.Basic) -> None:
    if not _seems_implied(env, expression, value):
        raise GuardNeeded(str(expression))
    type(env)._check_frozen(env, expression, value)


def _seems_implied(env: Any, expression: sympy.Basic, value: sympy.Basic) -> bool:
    """By trying sizes. The guard is then added, so a wrong yes could cost a recompile, but no result."""
    symbols = expression.free_symbols
    if not all(each.is_integer and each in env.backed_var_to_val for each in symbols):
        return False
    now = {each: env.backed_var_to_val[each] for each in symbols}
    known = [each.expr for each in env.guards if each.expr.free_symbols <= symbols]
    near = [abs(int(each)) + step for each in (*expression.atoms(sympy.Integer), *now.values()) for step in (-1, 0, 1)]
    groups = [symbols, *([each] for each in symbols if len(symbols) > 1)]
    for size, changed in itertools.product(dict.fromkeys([*_SIZES_TRIED, *near]), groups):
        sizes = now | dict.fromkeys(changed, sympy.Integer(size))
        allowed = all(size in env.var_to_range[each] for each in changed) and all(_gives(each, sizes) for each in known)
        if allowed and not _gives(expression, sizes, value):
            return False
    return True


def _gives(expression: sympy.Basic, sizes: dict[Any, Any], value: Any = sympy.true) -> bool:
    try:
        return bool(expression.xreplace(sizes) == value)
    except (ZeroDivisionError, AssertionError):  # Torch's own `Mod` asserts on a negative operand.
        return False

"""The parameters of the functions that make up a rule."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parameters_of(pattern: Callable[..., Any]) -> tuple[str, ...]:
    parameters = _parameters(pattern)
    if parameters is None:
        raise TypeError(f"A pattern must name each of its parameters, and {pattern!r} does not: wrap it in a lambda")
    return tuple(each.name for each in parameters)


def check_same_parameters(rule: str, names: Sequence[str], function: Callable[..., Any], role: str) -> None:
    """Raise unless `function` takes the pattern's arguments. It may call them otherwise, but not mix them up."""
    if not callable(function):
        raise TypeError(f"In the rule {rule}, {role} must be a function, not {function!r}")
    parameters = _parameters(function)
    if parameters is None:
        return
    own = [each.name for each in parameters]
    required = sum(each.default is each.empty for each in parameters)
    moved = any(name in own and own.index(name) != position for position, name in enumerate(names))
    if moved or not required <= len(names) <= len(own):
        raise ValueError(
            f"The parameters differ in the rule {rule}: the pattern takes ({', '.join(names)}), "
            f"but {role} takes ({', '.join(own)})"
        )


def by_position(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, taking its keyword-only arguments by position too."""
    parameters = _parameters(function) or []
    first = sum(each.kind is not each.KEYWORD_ONLY for each in parameters)
    keywords = [each.name for each in parameters[first:]]
    if not keywords:
        return function
    return lambda *args: function(*args[:first], **dict(zip(keywords, args[first:], strict=False)))


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A builtin.
        return None
    return None if any(each.kind in _VARIADIC for each in parameters) else parameters

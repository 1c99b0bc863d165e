"""Which ops draw random numbers: those with the tag, and custom ops whose body was seen to draw.

A custom op whose body cannot be looked into is neither known to draw nor known not to.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fxgraft._torch import operators
from fxgraft._torch.operators import HigherOrderOperator, OpOverload
from fxgraft._torch.replay import TorchDispatchMode

_seen: dict[str, bool | None] = {}
"""By op name, whether a traced body drew. None if it called an op of which that is unknown."""


def is_random(op: Any) -> bool:
    """Return whether some calls of `op` are known to draw random numbers."""
    if isinstance(op, HigherOrderOperator):
        return "rng_state" in op.name()
    return isinstance(op, OpOverload) and (is_tagged(op) or bool(_seen.get(op.name())))


def is_tagged(op: Any) -> bool:
    """Return whether torch itself knows that `op` draws random numbers."""
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def is_opaque(op: Any) -> bool:
    """Return whether `op` is a custom op of which nothing tells if it draws random numbers."""
    return operators.is_custom(op) and not is_tagged(op) and _seen.get(op.name()) is None


def is_switched_off(arguments: Mapping[str, Any]) -> bool:
    """Return whether the arguments of a random op, by name, turn its dropout off."""
    return arguments.get("dropout_p") == 0 or arguments.get("train") is False


@contextmanager
def tracing_body(name: str) -> Iterator[None]:
    """Record whether the block, which runs the body of the op `name`, draws random numbers."""
    with _DrawDetector() as detector:
        yield
    if detector.draws or _seen.get(name):
        _seen[name] = True
    else:
        _seen[name] = None if detector.met_opaque_op else _seen.get(name, False)


def forget(name: str) -> None:
    """Drop what was seen of an op's body, as the op has a new one."""
    _seen.pop(name, None)


class _DrawDetector(TorchDispatchMode):
    supports_higher_order_operators = True
    draws = met_opaque_op = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))  # First, as a nested op's body is traced only now.
        if not isinstance(op, OpOverload) or is_opaque(op):
            self.met_opaque_op = True
        elif is_random(op) and not is_switched_off(operators.bind(op, args, kwargs or {}) or {}):
            self.draws = True
        return result

"""The higher-precision run against which rounding is judged."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from fxgraft._torch.operators import OpOverload
from fxgraft._torch.precision import Widened
from fxgraft.ops.definition import lookup


def in_float64() -> AbstractContextManager[object]:
    return Widened(_reference)


def _reference(overload: OpOverload) -> Callable[..., Any] | None:
    op = lookup(overload)
    if op is None or any(each.function is op.reference for each in op.kernels):
        return None
    return lambda *args, **kwargs: op.schema.call(op.reference, op.schema.values(args, kwargs))

"""The table of converters.

A converter takes the builder and then the op's own arguments, with a `Value` for each tensor and dynamic size. It may
give its result in a wider dtype, which the caller rounds once, as torch's kernels do. For arguments that it does not
handle, it raises `Unconvertible`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from fxgraft.delegates.onnx.builder import Unconvertible, Value

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[Any, Callable[..., Any]] = {}
"""By an overload's name, such as `aten.add.Tensor`, or by the Python function for arithmetic on sizes."""


def converts(names: str) -> Callable[[Converter], Converter]:
    """Register a converter for overloads, written as `add.Tensor`, `relu` or `prims::sum`."""

    def register(converter: Converter) -> Converter:
        for name in names.split():
            namespace, _, overload = name.rpartition("::")
            CONVERTERS[f"{namespace or 'aten'}.{overload}{'' if '.' in overload else '.default'}"] = converter
        return converter

    return register


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unconvertible(f"it is converted only {what}")


def static(*numbers: Any) -> None:
    """Raise `Unconvertible` unless all the numbers are known at compile time."""
    require(not any(isinstance(number, Value) for number in numbers), "with constant arguments")


def axis(x: Value, dim: int) -> int:
    """Return a dimension counted from the front."""
    require(x.rank, "for a tensor that has dimensions")
    return dim % x.rank

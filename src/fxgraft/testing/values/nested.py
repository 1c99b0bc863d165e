"""Nested values as flat lists of paths, and the assertions on them."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy
import torch

from fxgraft.cache.objects import parts
from fxgraft.testing.values.tolerance import Tolerance

PLAIN = (type(None), numbers.Number, numpy.generic, str, bytes, enum.Enum, torch.dtype, torch.device, torch.layout)
"""Values that `==` compares."""


@dataclass(frozen=True)
class Container:
    """This stands for a container without its contents."""

    type: type
    keys: tuple[str, ...]


def flatten(value: Any, path: str, any_object: bool = False) -> dict[str, Any]:
    """Return each container and leaf by path, outermost first. With `any_object`, attributes are contents too."""
    return dict(_walk(value, path, any_object, ()))


def _walk(value: Any, path: str, any_object: bool, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (torch.Tensor, numpy.ndarray, type, FunctionType, slice, range, *PLAIN)):
        yield path, value
        return
    if any_object and isinstance(value, (set, frozenset)) and all(isinstance(item, PLAIN) for item in value):
        yield path, frozenset(value)
        return
    inside = _contents(value, any_object)
    if inside is None:
        raise TypeError(f"{path} is a {type(value).__name__}, which cannot be compared")
    yield path, Container(type(value), tuple(inside))
    if id(value) not in above:
        for key, item in inside.items():
            yield from _walk(item, path + key, any_object, (*above, id(value)))


def _contents(value: Any, any_object: bool) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, tuple) and (names := getattr(value, "_fields", getattr(value, "__match_args__", None))):
        return {f".{name}": item for name, item in zip(names, value, strict=False)}
    if dataclasses.is_dataclass(value):
        return {f".{field.name}": getattr(value, field.name, None) for field in dataclasses.fields(value)}
    is_cache = any(base.__module__.startswith("transformers.cache_utils") for base in type(value).__mro__)
    is_known = is_cache or isinstance(value, (tuple, list, deque, SimpleNamespace))
    return parts(value) if is_known or (any_object and hasattr(value, "__dict__")) else None


def structure_difference(actual: Mapping[str, Any], expected: Mapping[str, Any], leaf_types: bool) -> str | None:
    """Return the first way in which two flattened values are laid out differently."""
    for path, want in expected.items():
        got = actual[path]
        either_holds = isinstance(got, Container) or isinstance(want, Container)
        if (either_holds or leaf_types) and _type_of(got) is not _type_of(want):
            return f"{path} is of type {_type_of(got).__name__}, not {_type_of(want).__name__}"
        if either_holds and set(got.keys) != set(want.keys):
            if issubclass(want.type, (tuple, list, deque)):
                return f"{path} has length {len(got.keys)}, not {len(want.keys)}"
            lacking = [f"lacks {key}" for key in want.keys if key not in got.keys]
            extra = [f"has an extra {key}" for key in got.keys if key not in want.keys]
            return f"{path} {' and '.join(lacking + extra)}"
    return None


def _type_of(entry: Any) -> type:
    if isinstance(entry, Container):
        return entry.type
    return torch.Tensor if isinstance(entry, torch.Tensor) else type(entry)


def assert_same_structure(actual: Any, expected: Any, leaf_types: bool = True) -> None:
    """Raise an `AssertionError`, with the path to the first difference, unless types, lengths and keys agree.

    Args:
        actual, expected: Nested values. One that cannot be compared, such as a set, raises a `TypeError`.
        leaf_types: Also compare the types of what the containers hold.

    Example:
        >>> assert_same_structure((1, [None]), (torch.ones(2), [2.0]), leaf_types=False)
    """
    __tracebackhide__ = True
    if difference := structure_difference(flatten(actual, "value"), flatten(expected, "value"), leaf_types):
        raise AssertionError(difference)


def assert_same(actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None) -> None:
    """Raise an `AssertionError` unless two nested values agree in structure, dtypes, shapes, devices and values.

    Args:
        actual, expected: Tensors and plain values in tuples, lists, dicts, dataclasses or transformers' outputs.
        rtol, atol: As in `torch.allclose`. With neither, the tolerance goes by dtype.

    Example:
        >>> assert_same({"logits": torch.ones(2) + 1e-7}, {"logits": torch.ones(2)})
    """
    __tracebackhide__ = True
    assert_same_structure(actual, expected)
    tolerance, got = Tolerance(rtol, atol), flatten(actual, "value")
    for path, want in flatten(expected, "value").items():
        if not isinstance(want, Container) and (measure := tolerance.judge(path, got[path], want)).fault:
            raise AssertionError(str(measure))
